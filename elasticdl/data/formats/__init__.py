"""The file formats: one module for each, with a `Source` that yields a file's records.

To add a format:

1. Subclass `source.Source` in a new module. Set `format`, `extensions`, and `magic` or
   `recognizes`, since files need no extension. Implement `batches`, as in parquet.py.
2. List it in `FORMATS`, in registry.py. Have `output_format` (data/write/writer.py) refuse its
   extension, so that nobody asks for such a file and gets a folder of Parquet.
3. Add a function that writes it to `WRITERS`, in tests/data/rig.py, which runs the tests that all
   formats share.
4. In docs/data.md, add it to the table of formats and to the values of `format`.
5. If a file shows whether it is whole, check that in `_lack_of` (streams/folder/writing.py), so
   that --follow waits for one that is still being written.

A key of --data-reader-params is a field of `params.ReaderParams`.
"""
