"""The made-up GWAS files hold the effects that they are said to."""

import pytest

import torchmr as mr


def test_each_exposure_acts_on_its_own_outcome_alone(tmp_path):
    files = mr.simulate.files(tmp_path, 2, 2, effect=-0.5, loci=200, hits=40)
    table = mr.scan(*files, out=tmp_path / "o", methods="ivw")
    assert (abs(table.estimate - [-0.5, 0, 0, -0.5]) < 0.07).all()
    with pytest.raises(FileExistsError):
        mr.simulate.files(tmp_path, 2, 2)
