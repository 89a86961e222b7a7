"""The one label model: from cells, members and folders to classes and their numbers."""
