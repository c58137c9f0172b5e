"""The console: pages that are made of the HTTP API's answers. See docs/console.md."""
