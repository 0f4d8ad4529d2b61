import pytest

from admission.scoring.failures import is_allocation_failure


@pytest.mark.parametrize(
    ("message", "is_failure"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA driver error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("TopKMaskLogits failed with error code out of memory", True),
        ('torch_call_dispatcher( "aten::new_empty", "", stack) API call failed', True),
        ("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("DefaultCPUAllocator: can't allocate memory", True),
        ("could not create a primitive", True),
        ("could not create a primitive descriptor for the matmul primitive", False),
        ('torch_call_dispatcher( "aten::narrow", "", stack) API call failed', False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_failed_allocations_are_told_from_other_errors(message, is_failure):
    assert is_allocation_failure(RuntimeError(message)) == is_failure
