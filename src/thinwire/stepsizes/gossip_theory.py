"""The limits of the DoCoM paper's theorem 3.1. They are far too small to train with, and are never defaults."""

import math


def docom_limits(n: int, rho: float, omega: float, delta: float, L: float, beta: float, steps: int) -> dict[str, float]:
    """Equations 10, 11 and 23; the schedule above equation 12; and the transient time, less its factor (G₀ / σ²)³."""
    gamma = min(
        1 / (4 * rho),
        rho * n / (64 * omega**2),
        delta / (10 * omega),
        delta * rho * math.sqrt(max(0, 1 - delta / (8 * omega**2))) / (259 * omega**2),
    )
    if not gamma:
        return {}
    eta = gamma / L * min(math.sqrt((1 - beta) / (beta * n) * gamma * rho**3) / 45, rho**2 / (240 * omega))
    c = 8 * ((1 - beta) * L * (1 - rho * gamma)) ** 2 + L**2 * n / (rho * gamma) * (96 + 141 / 400 * (rho / omega) ** 2)
    return {
        "gamma": gamma,
        "eta": eta,
        "eta_limit": min(eta, math.sqrt(beta * n / (8 * c))),
        "scheduled_eta": n ** (2 / 3) / (L * steps ** (1 / 3)),
        "scheduled_beta": n ** (1 / 3) / steps ** (2 / 3),
        "scheduled_batch": steps ** (1 / 3) / n ** (2 / 3),
        "transient": n**3 / (delta**6 * rho**12),
    }
