"""Each recurrent layer is kept on a target's operator, adapted to it, or lowered to a loop."""
