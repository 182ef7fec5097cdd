"""Ops in terms of other ops, written once for all targets. Importing this registers them."""

from lstmconv.ir.tables import import_rules

import_rules(__name__)
