"""The memory service: collections of documents, and search over them."""
