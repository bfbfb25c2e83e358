"""Pictures, tables and explorers. The compiler reaches them only through `views`."""
