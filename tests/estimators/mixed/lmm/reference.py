"""A linear mixed model computed from dense n x n matrices, and simulated data for it."""

import numpy as np
import pandas as pd

import formreg as fr
from formreg.data.sources import open_source
from formreg.design.matrix import DesignMatrix
from formreg.design.random_effects import RandomDesign
from formreg.design.sample import build_sample
from formreg.design.spec import DesignSpec
from formreg.estimators.mixed.lmm.solver import solve_lmm
from formreg.estimators.mixed.parameterization import list_parameter_indices


def simulate_groups(seed=0, row_count=150, scale=1.0):
    """Simulate groups a within b within c, crossed with d and e, with weights w."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["x", "z", "o"])
    data["a"] = rng.integers(24, size=row_count)
    data["b"] = rng.permutation(24)[data.a] % 10
    data["c"] = data.b % 4
    data["d"], data["e"] = rng.integers(7, size=row_count), rng.integers(5, size=row_count)
    data["f"] = rng.choice(list("pqr"), row_count)
    data["w"] = rng.uniform(0.3, 3, row_count)
    data["y"] = 3 + data.x + rng.normal(size=row_count)
    for name in "abcde":
        intercepts, slopes = scale * rng.normal(size=(2, 24))[:, data[name]]
        data["y"] += intercepts + 0.6 * slopes * data.x
    return data


def build_designs(formula, data, weights=None):
    """Return the leading arguments of `solve_lmm`."""
    formula = fr.Formula(formula)
    weights = weights and fr.Formula(f"{weights} ~ 1").response
    sample = build_sample(formula, open_source(data, None), {}, weights=weights)
    spec = DesignSpec.learn_from_sample(formula, sample)
    return spec, RandomDesign.learn_from_sample(formula, sample), sample


def solve_formula(formula, data, weights=None, reml=True, df_method="satterthwaite"):
    return solve_lmm(*build_designs(formula, data, weights), reml=reml, df_method=df_method)


def whiten_coefficients(solution):
    """Return the weights of each coefficient that is not aliased on the effects."""
    fixed = solution.fixed_effects
    return fixed.convert_to_unshifted(fixed.inverse_r)[fixed.kept_columns]


class DenseModel:
    """The textbook formulas at the variances of `solution`.

    The parameters are the distinct entries of each covariance matrix, then sigma².
    """

    def __init__(self, designs, solution, reml):
        spec, random_design, sample = designs
        frame = sample.require_frame("a test")
        self.x = DesignMatrix.build_transposed(spec, frame)[solution.fixed_effects.kept_columns].T
        self.y = frame.response - (0 if frame.offset is None else frame.offset)
        self.reml, self.z, self.effect_covariances, self.derivatives = reml, [], [], []
        self.groupings, self.estimates = random_design.groupings, solution.grouping_estimates
        for grouping, (codes, columns), estimates in zip(
            self.groupings, random_design.evaluate_frame(frame), self.estimates, strict=True
        ):
            indicators = np.eye(grouping.level_count)[codes]
            self.z.append(np.einsum("ng,in->ngi", indicators, columns).reshape(len(codes), -1))
            identity = np.eye(grouping.level_count)
            self.effect_covariances.append(np.kron(identity, estimates.covariance))
            for i, j in zip(*list_parameter_indices(grouping.block_sizes), strict=True):
                product = (codes[:, None] == codes) * np.outer(columns[i], columns[j])
                self.derivatives.append(product if i == j else product + product.T)
        weights = np.ones(len(self.y)) if frame.weights is None else frame.weights
        self.derivatives = np.array([*self.derivatives, np.diag(1 / weights)])
        self.v = solution.sigma**2 * self.derivatives[-1]
        for z, covariance in zip(self.z, self.effect_covariances, strict=True):
            self.v += z @ covariance @ z.T
        self.v_inverse = np.linalg.inv(self.v)
        self.weighted_x = self.v_inverse @ self.x
        self.vcov = np.linalg.inv(self.x.T @ self.weighted_x)
        self.coefficients = self.vcov @ self.weighted_x.T @ self.y
        self.projection = self.v_inverse - self.weighted_x @ self.vcov @ self.weighted_x.T
        self.residuals = self.projection @ self.y
        self.products = (self.projection if reml else self.v_inverse) @ self.derivatives
        self.information = np.einsum("aij,bji->ab", self.products, self.products)
        self.forms = self.weighted_x.T @ self.derivatives @ self.weighted_x

    def compute_log_likelihood(self):
        df = len(self.y) - self.reml * len(self.vcov)
        deviance = np.linalg.slogdet(self.v)[1] - self.reml * np.linalg.slogdet(self.vcov)[1]
        return -(deviance + self.y @ self.residuals + df * np.log(2 * np.pi)) / 2

    def compute_modes_and_sds(self, index):
        z, covariance = self.z[index], self.effect_covariances[index]
        conditional = covariance - covariance @ z.T @ self.v_inverse @ z @ covariance
        shape = self.groupings[index].level_count, -1
        sds = np.sqrt(conditional.diagonal())
        return (covariance @ z.T @ self.residuals).reshape(shape), sds.reshape(shape)

    def compute_cholesky_derivatives(self):
        """Return the gradient and Hessian in Cholesky factors and sigma², and their Jacobian."""
        vectors = self.derivatives @ self.residuals
        gradient = np.einsum("aii->a", self.products) - vectors @ self.residuals
        hessian = 2 * vectors @ self.projection @ vectors.T - self.information
        jacobian, curvature, start = np.eye(len(gradient)), np.zeros(hessian.shape), 0
        for grouping, estimates in zip(self.groupings, self.estimates, strict=True):
            rows, columns = list_parameter_indices(grouping.block_sizes)
            own, start = slice(start, start + len(rows)), start + len(rows)
            factor = _compute_semidefinite_cholesky(estimates.covariance)
            steps = np.zeros((len(rows), *factor.shape))
            steps[np.arange(len(rows)), rows, columns] = 1.0
            first, second = steps @ factor.T, np.einsum("aik,bjk->abij", steps, steps)
            jacobian[own, own] = (first + first.swapaxes(-1, -2))[:, rows, columns].T
            second = (second + second.swapaxes(-1, -2))[:, :, rows, columns]
            curvature[own, own] = second @ gradient[own]
        return gradient @ jacobian, jacobian.T @ hessian @ jacobian + curvature, jacobian

    def compute_satterthwaite_df(self):
        _, hessian, jacobian = self.compute_cholesky_derivatives()
        gradients = np.einsum("aii->ia", self.vcov @ self.forms @ self.vcov) @ jacobian
        variances = np.einsum("ia,ab,ib->i", gradients, np.linalg.pinv(hessian), gradients)
        return self.vcov.diagonal() ** 2 / variances

    def compute_kenward_roger(self):
        """Return the adjusted covariance, and the df of each coefficient."""
        weights = 2 * np.linalg.inv(self.information)
        vectors = self.derivatives @ self.weighted_x
        correction = np.einsum("ab,ani,bnj->ij", weights, vectors, self.projection @ vectors)
        gradients = np.einsum("aii->ia", self.vcov @ self.forms @ self.vcov)
        variances = np.einsum("ia,ab,ib->i", gradients, weights, gradients)
        adjusted = self.vcov + 2 * self.vcov @ correction @ self.vcov
        return adjusted, 2 * self.vcov.diagonal() ** 2 / variances


def _compute_semidefinite_cholesky(matrix):
    remainder, factor = matrix.copy(), np.zeros(matrix.shape)
    for index in range(len(matrix)):
        if remainder[index, index] > 1e-10 * matrix[index, index]:
            factor[:, index] = remainder[:, index] / np.sqrt(remainder[index, index])
            remainder -= np.outer(factor[:, index], factor[:, index])
    return factor
