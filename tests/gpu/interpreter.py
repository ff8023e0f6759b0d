"""Makes Triton's interpreter stricter, and about three times as fast."""

import dataclasses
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
    # The overflow checks are computed and then dropped, since the interpreter has no debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    find_dtype, dtypes = interpreter._get_np_dtype, {}

    def remembered_dtype(kind):  # every operation would build a table of them all
        if (name := kind.scalar.name) not in dtypes:
            dtypes[name] = find_dtype(kind)
        return dtypes[name]

    interpreter._get_np_dtype = remembered_dtype

    if triton.__version__.startswith("3.6."):  # its loop bounds fail with NumPy 2.4
        patch_tensor = interpreter._patch_lang_tensor

        def patch_index(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        interpreter._patch_lang_tensor = patch_index
