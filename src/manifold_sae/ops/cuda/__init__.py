"""Triton kernels. `dispatch` imports these modules when the first CUDA tensor arrives.

The kernels avoid a sort and a dense mask in selection, copies of the selected rows in decoding, a
residual for each of Matryoshka's prefixes, a dense weight gradient, and a launch for each group.
"""
