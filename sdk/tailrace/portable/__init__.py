"""Tools and agents that cross a boundary. A framework is imported only by its own adapter."""

from tailrace.portable.contracts import contract
from tailrace.portable.schema_tool import SchemaTool

__all__ = ["SchemaTool", "contract"]
