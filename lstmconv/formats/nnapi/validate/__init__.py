"""Android's rules for a model. They run on every graph that is read or written."""

from lstmconv.formats.nnapi.validate.faults import kernel_faults
from lstmconv.formats.nnapi.validate.level import feature_level
from lstmconv.formats.nnapi.validate.structure import execution_order, violations

__all__ = ["execution_order", "feature_level", "kernel_faults", "violations"]
