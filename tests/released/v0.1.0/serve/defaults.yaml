# Every setting has its default.
