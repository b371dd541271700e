"""Models with a train_step of their own, written as a Keras user would."""

import keras
import tensorflow as tf
from keras import layers, ops


def stack(inputs, *units, activation="tanh"):
    hidden = [layers.Dense(n, activation) for n in units[:-1]]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(units[-1])])


class Draw(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(5)

    def call(self, mean, log_variance):
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise


class Variational(keras.Model):
    """It has no call, and takes no y."""

    def __init__(self, width=4):
        super().__init__()
        x = keras.Input((width,))
        hidden = layers.Dense(6, "relu")(x)
        moments = layers.Dense(2)(hidden), layers.Dense(2)(hidden)
        self.encoder = keras.Model(x, [*moments, Draw()(*moments)])
        self.decoder = stack(2, 6, width)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("loss", "error", "divergence")]
        self.compile(keras.optimizers.Adam(0.01))

    @property
    def metrics(self):
        return self.trackers

    def measure(self, x):
        mean, log_variance, code = self.encoder(x)
        error = ops.mean(ops.sum(ops.square(x - self.decoder(code)), 1))
        divergence = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, 1)) / 2
        values = error + divergence, error, divergence
        for tracker, value in zip(self.trackers, values, strict=True):
            tracker.update_state(value)
        return values[0]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.measure(data)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def test_step(self, data):
        self.measure(data)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class Adversarial(keras.Model):
    """Two optimizers and two tapes. Its logs are not its metrics, so they are the last batch's."""

    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([stack(3, 5), layers.BatchNormalization(), stack(5, 4)])
        self.judge = keras.Sequential([stack(4, 5), layers.LeakyReLU(), stack(5, 1)])
        self.seeds = keras.random.SeedGenerator(3)
        self.judged = keras.metrics.Mean(name="judge")
        self.compile(keras.optimizers.RMSprop(0.01), keras.optimizers.SGD(0.05, momentum=0.5))

    def compile(self, for_judge, for_maker):
        super().compile()
        self.for_judge, self.for_maker = for_judge, for_maker

    def fakes(self, real):
        noise = keras.random.normal((tf.shape(real)[0], 3), seed=self.seeds)
        return self.maker(noise, training=True)

    def judge_loss(self, real, fake):
        scores = self.judge(ops.concatenate([real, fake]))
        truth = ops.concatenate(
            [ops.ones((tf.shape(real)[0], 1)), ops.zeros((tf.shape(fake)[0], 1))]
        )
        return keras.losses.BinaryCrossentropy(from_logits=True)(truth, scores)

    def train_step(self, real):
        fake = self.fakes(real)
        with tf.GradientTape() as tape:
            judge_loss = self.judge_loss(real, fake)
        weights = self.judge.trainable_weights
        self.for_judge.apply(tape.gradient(judge_loss, weights), weights)
        with tf.GradientTape() as tape:
            maker_loss = ops.mean(ops.softplus(-self.judge(self.fakes(real))))
        weights = self.maker.trainable_weights
        self.for_maker.apply(tape.gradient(maker_loss, weights), weights)
        self.judged.update_state(judge_loss)
        return {"judge": self.judged.result(), "maker": maker_loss}


class Penalised(Adversarial):
    """A Wasserstein GAN with a gradient penalty."""

    def judge_loss(self, real, fake):
        between = fake + keras.random.uniform((tf.shape(real)[0], 1), seed=self.seeds) * (
            real - fake
        )
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.judge(between)
        slopes = tf.norm(tape.gradient(scores, [between])[0], axis=1)
        distance = ops.mean(self.judge(fake)) - ops.mean(self.judge(real))
        return distance + 10 * ops.mean((slopes - 1) ** 2)


class Distiller(keras.Model):
    """The teacher is not frozen: the step leaves it out."""

    def __init__(self):
        super().__init__()
        self.teacher, self.student = stack(4, 8, 3), keras.Sequential([layers.Dense(3)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(keras.optimizers.AdamW(0.01), loss, weighted_metrics=["accuracy"])

    def call(self, x):
        return self.student(x)

    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        taught = ops.softmax(self.teacher(x, training=False) / 2)
        with tf.GradientTape() as tape:
            logits = self(x, training=True)
            soft = keras.losses.KLDivergence()(taught, ops.softmax(logits / 2))
            loss = self.compute_loss(x, y, logits, weights) + 4 * soft
        own = self.student.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, own), own, strict=True))
        return {**self.compute_metrics(x, y, logits, weights), "soft": soft}
