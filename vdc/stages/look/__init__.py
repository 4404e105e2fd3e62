"""The look, a color grade: pre-LUT spatial terms, a 3D LUT, and post-LUT spatial terms.

Applying: stage.py, over forward.py, terms.py, maps.py, lut.py and gamut.py.
Fitting: fit.py, over search.py, gauss_newton.py, model.py and lut_refinement.py.
"""
