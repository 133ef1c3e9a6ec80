"""Stage 1: reads data files of any size into one sorted, typed table."""

from walkfold.config.read_options import Reading
from walkfold.core.column_names import normalize_case
from walkfold.ingest.blocks import read_blocks
from walkfold.ingest.command import ingest_files
from walkfold.ingest.scan import scan_fields, scan_table
from walkfold.ingest.schema.keys import find_keys
from walkfold.ingest.sort import write_sorted
from walkfold.ingest.summary import Summary
