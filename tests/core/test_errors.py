from seatrial.core.errors import first_line


def test_a_librarys_error_is_told_in_one_line_even_if_it_has_no_text():
    assert first_line(ValueError("\nno such key\nand a long story")) == "no such key"
    assert first_line(AssertionError()) == "AssertionError"
