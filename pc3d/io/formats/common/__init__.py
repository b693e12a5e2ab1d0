"""The reader and writer interfaces, and the column and value handling that formats share."""
