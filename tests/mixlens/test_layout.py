from collections import Counter

from mixlens.interp.lifting.cache import source_files


def test_no_folder_has_more_than_sixteen_modules():
    counts = Counter(file.parent for file in source_files() if file.suffix == ".py")
    assert len(counts) > 20
    assert {folder: count for folder, count in counts.items() if count > 16} == {}
