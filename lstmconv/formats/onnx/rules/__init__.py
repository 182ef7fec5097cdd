"""Importing this package registers the reading and writing rules of every operator."""

from lstmconv.ir.tables import import_rules

import_rules(__name__)
