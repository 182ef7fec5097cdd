"""Rewrites that make any graph smaller and plainer, whatever the target."""

from lstmconv.passes.simplify.driver import RULES, TIDY_RULES, simplify, tidy

__all__ = ["RULES", "TIDY_RULES", "simplify", "tidy"]
