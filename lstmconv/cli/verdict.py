"""A verification in a few lines."""

from typing import TYPE_CHECKING

from lstmconv.cli import terminal

if TYPE_CHECKING:
    from lstmconv import Verification


def show_verdict(verification: "Verification") -> None:
    gates = verification.gates
    if not gates:
        terminal.say(verification.verdict)
        return
    legs = dict.fromkeys(f"{check.reference} against {check.other}" for check in gates)
    calls = max(check.calls for check in gates)
    terminal.say(
        f"{verification.verdict}: largest error {verification.max_error:.2g} over {calls} calls"
    )
    for leg in legs:
        terminal.say(f"  {leg}")
