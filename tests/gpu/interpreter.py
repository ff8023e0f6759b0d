"""Makes Triton's interpreter stricter, and about twice as fast."""

import functools


@functools.cache
def prepare():
    import triton
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    set_attr, call = TensorHandle.set_attr, InterpretedFunction.__call__
    swapped = set()

    def check_promise(handle, key, value):
        # The interpreter ignores an alignment hint. On a GPU a false one is a fault.
        if key == "tt.divisibility":
            addresses = handle.data.astype("int64")
            itemsize = handle.get_element_ty().primitive_bitwidth // 8
            assert addresses[0] % value[0] == 0, "a wide access is misaligned"
            assert (addresses[1:] - addresses[:-1] == itemsize).all(), "a wide access has gaps"
        set_attr(handle, key, value)

    def call_helper(function, *args, **kwargs):
        # Every call swaps triton.language for NumPy again, though once for each module is enough.
        if function.fn.__module__ in swapped:
            return function.rewrite()(*args, **kwargs)
        swapped.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    TensorHandle.set_attr, InterpretedFunction.__call__ = check_promise, call_helper

    if triton.__version__.startswith("3.6."):  # its loop bounds fail with NumPy 2.4
        patch_tensor = interpreter._patch_lang_tensor

        def patch_index(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        interpreter._patch_lang_tensor = patch_index
