# For data behind a URL, such as s3://bucket/train: +data.storage_options.endpoint_url=...
storage_options: {}
retries: 8
read_timeout: 60
# Local disk for what was read, such as 200GB.
disk_cache: null
