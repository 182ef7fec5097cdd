"""The writing rules, by family of ops."""

from lstmconv.ir.tables import import_rules

import_rules(__name__)
