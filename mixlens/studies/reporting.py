"""`write_report`: the page of a folder, after joining any trackers that write into it."""

from pathlib import Path

from mixlens.catalogue.analyses import ANALYSES
from mixlens.files import PathLike
from mixlens.interp.declaring import collecting
from mixlens.interp.tracker import has_tracked_runs, load_tracked
from mixlens.report.page import report_into
from mixlens.report.trained import models_of
from mixlens.studies.outputs import draw, earlier_result, require_same_models, write_analysis
from mixlens.written import OutputFolder


def write_report(folder: PathLike, *, overwrite: bool = False) -> Path:
    """Write `report.html`: one offline page that a colleague can read alone.

    It says what was trained and what was found, shows the model at any chosen checkpoint, and holds
    the figures and tables for download.

    Args:
        folder: the folder of a study, or of any command's `--out`, whose `results/*.nc` are read.
            The measurements of trackers in it are first written as a result with its figures.
        overwrite: also replace files that mixlens didn't write, or that were changed since.

    Returns:
        The path of the page.

    Example:
        >>> result = ml.loss(ml.circuits.induction_model(), ml.MarkovMixture(), n_sequences=20)
        >>> _ = ml.save_result(result, "out/results/loss.nc")
        >>> ml.write_report("out").name
        'report.html'
    """
    out, entry = OutputFolder(Path(folder), overwrite), ANALYSES["decomposition"]
    if has_tracked_runs(out.path):
        with collecting():  # the page shows the warnings
            result = load_tracked(out.path)
        if (earlier := earlier_result(out, entry.name)) is not None:
            require_same_models(out, entry.name, earlier, models_of(result))
        write_analysis(out, entry, result, draw(entry, result, {}))
    return report_into(out)
