"""The store for S3, GCS and Azure. It is imported only when a path is a URL, since it needs the extra `cloud`."""
