"""The built-in library's cut-outs: procedural surfaces and objects, which contain no third-party pixels.

They are bit-identical on every machine, because this package uses only operations that IEEE 754 rounds exactly:
elementwise +, -, *, / and sqrt. It must not use `**`, transcendental functions, float reductions, matrix products,
`np.interp`, numpy's `Generator` or OpenCV, whose results depend on the CPU or on the library's version.
"""
