"""The optimizers as the textbook has them, in float64 and without shmps's own arithmetic."""

import numpy as np


class Reference:
    def __init__(self, name, weights, **options):
        self.name, self.options, self.t = name, options, 0
        self.w = np.array(weights, np.float64)
        first = {"a": 0, "m": 0, "v": 0, "n": 0.1 if name == "FTRL" else 0, "z": 0}
        given = options.get("initial_state", {})
        first |= given if isinstance(given, dict) else dict.fromkeys("n" if name == "FTRL" else first, given)
        self.state = {key: np.full_like(self.w, value) for key, value in first.items()}

    def update(self, g, touched=None):
        """`touched` marks the pushed rows of a sparse table."""
        option, self.t = self.options.get, self.t + 1
        lr = option("lr")(self.t) if callable(option("lr")) else option("lr", 1)
        if option("clip_norm"):
            g = g * min(1, option("clip_norm") / np.linalg.norm(g))
        g = np.clip(g, -option("clip_value", np.inf), option("clip_value", np.inf))
        w, decay = self.w, option("weight_decay", 0)
        if option("decoupled"):
            decayed = w * (1 - lr * decay)
        else:
            decayed, g = w, g - decay * w if self.name == "Sum" else g + decay * w
        w, state = getattr(self, self.name.lower())(decayed, g, lr, option, **self.state)
        every_row = self.name == "Adam" or (self.name == "Momentum" and not option("lazy"))
        rows = slice(None) if touched is None or every_row else touched
        self.w[rows] = w[rows]
        for key, value in state.items():
            self.state[key][rows] = value[rows]

    def sum(self, w, g, lr, option, **_):
        return w + g, {}

    def sgd(self, w, g, lr, option, **_):
        return w - lr * g, {}

    def momentum(self, w, g, lr, option, a, **_):
        mu = option("momentum", 0.9)
        a = mu * a + g
        return w - lr * (g + mu * a if option("nesterov") else a), {"a": a}

    def adam(self, w, g, lr, option, m, v, **_):
        b1, b2 = option("betas", (0.9, 0.999))
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        top = (b1 * m + (1 - b1) * g if option("nesterov") else m) / (1 - b1**self.t)
        return w - lr * top / (np.sqrt(v / (1 - b2**self.t)) + option("eps", 1e-8)), {"m": m, "v": v}

    lazyadam = adam

    def adagrad(self, w, g, lr, option, n, **_):
        n = n + ((g**2).mean(1, keepdims=True) if option("rowwise") else g**2)
        return w - lr * g / (np.sqrt(n) + option("eps", 1e-10)), {"n": n}

    def ftrl(self, w, g, lr, option, n, z, **_):
        q, l1, grown = -option("lr_power", -0.5), option("l1", 0), n + g**2
        z = z + g - w * (grown**q - n**q) / lr
        w = np.where(abs(z) > l1, (np.sign(z) * l1 - z) / (grown**q / lr + 2 * option("l2", 0)), 0)
        return w, {"n": grown, "z": z}
