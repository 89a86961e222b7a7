"""How an ``ImageRecords`` reads, caches and decodes its images."""
