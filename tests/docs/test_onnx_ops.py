from tools import list_onnx_ops


def test_the_table_of_onnx_ops_is_current():
    """`python tools/list_onnx_ops.py` writes it."""
    assert list_onnx_ops.markdown() in list_onnx_ops.PAGE.read_text()
