"""Write survey.sas7bcat with ReadStat's C library, since neither haven nor pyreadstat can.

Usage: python tests/files/generate_sas_catalog.py PATH_TO_LIBREADSTAT
tests/r/generate_statistical_files.R writes the other files in this directory.
"""

import ctypes
import sys
from pathlib import Path

READSTAT_TYPE_DOUBLE = 5


def write_catalog(library_path: str, output_path: Path) -> None:
    library, content = ctypes.CDLL(library_path), bytearray()
    library.readstat_writer_init.restype = ctypes.c_void_p
    library.readstat_add_label_set.restype = ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    def append_bytes(address, size, _context):
        content.extend(ctypes.string_at(address, size))
        return size

    writer = ctypes.c_void_p(library.readstat_writer_init())
    library.readstat_set_data_writer(writer, append_bytes)
    labels = ctypes.c_void_p(library.readstat_add_label_set(writer, READSTAT_TYPE_DOUBLE, b"DOSE"))
    for code, label in {1: b"none", 2: b"low", 10: b"high"}.items():
        library.readstat_label_double_value(labels, ctypes.c_double(code), label)
    assert library.readstat_begin_writing_sas7bcat(writer, None) == 0
    assert library.readstat_end_writing(writer) == 0
    output_path.write_bytes(content)


if __name__ == "__main__":
    write_catalog(sys.argv[1], Path(__file__).with_name("survey.sas7bcat"))
