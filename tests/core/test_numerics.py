from threadpoolctl import threadpool_info, threadpool_limits

from walkfold.core.numerics import limit_blas_threads


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_blas_limit_holds_until_the_last_overlapping_context_exits():
    earlier, later = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2, user_api="blas"):
        earlier.__enter__()
        with later:
            earlier.__exit__(None, None, None)
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == {2}
