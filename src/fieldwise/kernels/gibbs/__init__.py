"""Kernels for Gibbs sampling and ALS: each parameter in turn is drawn given all others.

A row's score is linear in any one parameter θ, with derivative h. With row weights s², residuals e, a prior
N(μ, σ² / λ) and noise of variance σ²:

    P = Σ s²h² + λ,    θ ← (Σ s²h (e + θh) + λμ) / P + σ z / √P,    z ~ N(0, 1), or 0 for ALS

Row j of `table` is (w_j, v_j1 … v_jk, zeros). Row r of `cache` is s · (1, q_1 … q_k, zeros, e), where
q = Σ x_j v_j. The derivatives of feature j are then x · (1, q − x v_j). They are gathered into one dense column
for each parameter, swept there, and scattered back.

A feature that a row has more than once also pairs with itself. With X = Σ x and S = Σ x² over its entries,
the score has the term ½ (X² − S) |v_j|², which a draw takes as linear: the derivatives are (X, X q − S v_j).

The row of a block is a stand-in feature: its weight is the score of its entries, and its vector their q.

Loops go tile by tile because LLVM keeps a vector whose length is no power of two in scalars from one pass to the next.
"""
