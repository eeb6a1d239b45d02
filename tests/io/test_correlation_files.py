import pytest

from torchmr.io.tables import read_correlations


@pytest.mark.parametrize(
    "text",
    [
        ",a,b\na,1,0.5\nb,0.5,1\n",
        "LD in Europeans,,\n,,\n,a,b\na,1,0.5\nb,0.5,1\n",
        ",a,b,\na,1,0.5,\nb,0.5,1,\n",
        "snp;a;b\n a ;1;0.5\nb;0.5;1\n",
    ],
)
def test_a_matrix_reads_the_same_as_a_spreadsheet_saves_it(text, tmp_path):
    (tmp_path / "ld.csv").write_text(text)
    assert read_correlations(tmp_path / "ld.csv").to_dict() == {"a": {"a": 1, "b": 0.5}, "b": {"a": 0.5, "b": 1}}
