"""Tools that cross a boundary. Each framework's adapter is a module that imports that framework."""

from tailrace.portable.contracts import contract
from tailrace.portable.schema_tool import SchemaTool

__all__ = ["SchemaTool", "contract"]
