import gc

import pytest

from fastfill.cli.startup import loading


def test_the_collector_rests_while_loading_and_resumes_even_after_an_error():
    with pytest.raises(KeyError), loading():
        kept, resting = [[]], not gc.isenabled()
        raise KeyError
    assert resting
    assert gc.isenabled()
    assert not any(each is kept for each in gc.get_objects())
    gc.unfreeze()
