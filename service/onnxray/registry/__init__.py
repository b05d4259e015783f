"""Models, versions, aliases, jobs and tokens: every read of them and every change of state."""

from onnxray.registry.access import Access
from onnxray.registry.catalog import Catalog
from onnxray.registry.core import Registry

__all__ = ["Access", "Catalog", "Registry"]
