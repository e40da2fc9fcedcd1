"""The base class of tables, summaries and reports, and atomic file output."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from formreg.errors import FormregError, check_choice
from formreg.overwrite import FileKeys, PathLike, check_output_path
from formreg.tables.blocks import DocumentBlock
from formreg.tables.renderers.plain_text import render_text
lazy from formreg.tables.renderers.html import render_html
lazy from formreg.tables.renderers.latex import render_latex
lazy from formreg.tables.renderers.markdown import render_markdown
lazy from formreg.tables.renderers.spreadsheets import write_csv, write_xlsx
lazy from formreg.tables.renderers.word import write_docx

_SUFFIXES = (".html", ".md", ".tex", ".docx", ".xlsx", ".csv", ".txt")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block succeeds.

    An existing file keeps its permissions. An OSError is raised as a FormregError.
    """
    target_path = Path(path).expanduser().resolve()
    suffixes = "".join(target_path.suffixes[-2:])
    temporary_path = target_path.with_name(f".{secrets.token_hex(6)}{suffixes}")
    try:
        temporary_path.touch()
        yield temporary_path
        if target_path.is_file():
            shutil.copymode(target_path, temporary_path)
        temporary_path.replace(target_path)
    except OSError as error:
        raise FormregError(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


class Document:
    """Base class of results that can be printed, rendered and saved.

    A subclass implements `build_blocks`. Each format's libraries are imported on first use.
    """

    title = "formreg"
    _input_keys: FileKeys = frozenset()

    def protect_inputs(self, input_keys: FileKeys) -> None:
        """Make `save` refuse to overwrite the given input files.

        Parameters
        ----------
        input_keys : frozenset
            The keys that identify the files, from a source's metadata.
        """
        # Plain assignment would fail in the subclasses that are frozen dataclasses.
        vars(self)["_input_keys"] = self._input_keys | input_keys

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the document's headings, paragraphs, tables and images, in order."""
        raise NotImplementedError

    def __str__(self) -> str:
        return render_text(self.build_blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook displays."""
        return self.to_html()

    def to_html(self) -> str:
        """Render the document as an HTML fragment.

        Returns
        -------
        str
            A ``<div>`` with its own styles and embedded images. `save` writes a complete page.

        Examples
        --------
        >>> import formreg as fr
        >>> '<td class="r">8</td>' in fr.Table({"df": [8]}, ["Residuals"]).to_html()
        True
        """
        return render_html(self.build_blocks())

    def to_markdown(self) -> str:
        """Render the document as Markdown.

        Returns
        -------
        str
            Markdown with pipe tables and embedded images.

        Examples
        --------
        >>> import formreg as fr
        >>> print(fr.Table({"df": [8]}, ["Residuals"]).to_markdown(), end="")
        |           |  Df |
        | :-------- | --: |
        | Residuals |   8 |
        """
        return render_markdown(self.build_blocks())

    def to_latex(self) -> str:
        r"""Render the document as a LaTeX fragment.

        Returns
        -------
        str
            LaTeX that requires the booktabs package. Images are replaced by their descriptions.

        Examples
        --------
        >>> import formreg as fr
        >>> r"Residuals & 8 \\" in fr.Table({"df": [8]}, ["Residuals"]).to_latex()
        True
        """
        return render_latex(self.build_blocks())

    def save(self, path: PathLike) -> None:
        """Write the document to `path`, in the format that its suffix selects.

        Parameters
        ----------
        path : str or path-like
            Output file, with the suffix .html, .md, .tex, .docx, .xlsx, .csv or .txt. An existing
            file is replaced atomically. A CSV file contains only the main table.

        Raises
        ------
        OptionError
            If the suffix is not supported, or `path` is a file that the data was read from.
        MissingExtraError
            If .docx is requested without the 'word' extra, or .xlsx without the 'excel' extra.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import formreg as fr
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "table.csv")
        ...     fr.Table({"df": [8]}, ["Residuals"]).save(path)
        ...     path.read_text("utf-8-sig").splitlines()
        [',Df', 'Residuals,8']
        """
        check_output_path(path, self._input_keys)
        suffix = Path(path).suffix.lower()
        check_choice("the suffix of path", suffix, _SUFFIXES)
        with write_atomically(path) as temporary_path:
            match suffix:
                case ".docx":
                    write_docx(self.build_blocks(), temporary_path)
                case ".xlsx":
                    write_xlsx(self.build_blocks(), temporary_path)
                case ".csv":
                    write_csv(self.build_blocks(), temporary_path)
                case _:
                    text = self._render_text_file(suffix)
                    temporary_path.write_text(text, "utf-8", "backslashreplace")

    def _render_text_file(self, suffix: str) -> str:
        """Return the contents of a file whose `suffix` is .html, .md, .tex or .txt."""
        match suffix:
            case ".html":
                return render_html(self.build_blocks(), page_title=self.title)
            case ".md":
                return self.to_markdown()
            case ".tex":
                return self.to_latex()
        return f"{self}\n"
