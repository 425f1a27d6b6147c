//! The activations that can be fused into a cast. Each is a curve and, if it is gated, a gate.

use crate::{Checked, Refusal};

/// The function `f` of an activation. A backend defines each curve and its slope once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Curve {
    /// `max(x, 0)`
    Relu,
    /// `max(x, 0)²`
    SquaredRelu,
    /// `σ(x)`
    Sigmoid,
    /// `x σ(x)`
    Silu,
    /// `x σ(1.702 x)`
    QuickGelu,
    /// GELU in its tanh form.
    Gelu,
    /// `z σ(alpha z)`, with `z = min(x, limit)`
    ClampedSilu,
    /// `beta1 tanh(x / beta1) σ(x)`
    Situ,
}

/// The function `u` that a gated activation applies to the second half of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// `g`
    Linear,
    /// `clamp(g, -limit, limit) + offset`
    Clamped,
    /// `beta2 tanh(g / beta2)`
    Tanh,
}

macro_rules! activations {
    ($($variant:ident = $name:literal: $curve:ident, $gate:expr;)+) => {
        named_enum! {
            /// An activation, under TransformerEngine's name. A gated one takes `[M, 2H]` and gives
            /// `[M, H]`: the curve of the first half times the gate of the second.
            #[non_exhaustive]
            Activation as "activation" {
                $(#[doc = concat!("`\"", $name, "\"`")] $variant = $name,)+
            }
        }

        #[doc(hidden)]
        impl Activation {
            /// The function of the input, or of its first half.
            pub const fn curve(self) -> Curve {
                match self { $(Self::$variant => Curve::$curve,)+ }
            }

            /// The function of the input's second half, if the activation is gated.
            pub const fn gate(self) -> Option<Gate> {
                match self { $(Self::$variant => $gate,)+ }
            }
        }
    };
}

activations! {
    Relu = "relu": Relu, None;
    Srelu = "srelu": SquaredRelu, None;
    Silu = "silu": Silu, None;
    Qgelu = "qgelu": QuickGelu, None;
    Gelu = "gelu": Gelu, None;
    Glu = "glu": Sigmoid, Some(Gate::Linear);
    Reglu = "reglu": Relu, Some(Gate::Linear);
    Sreglu = "sreglu": SquaredRelu, Some(Gate::Linear);
    Swiglu = "swiglu": Silu, Some(Gate::Linear);
    Qgeglu = "qgeglu": QuickGelu, Some(Gate::Linear);
    Geglu = "geglu": Gelu, Some(Gate::Linear);
    ClampedSwiglu = "clamped_swiglu": ClampedSilu, Some(Gate::Clamped);
    Situglu = "situglu": Situ, Some(Gate::Tanh);
}

impl Activation {
    /// Whether the input has two halves.
    pub const fn is_gated(self) -> bool {
        self.gate().is_some()
    }

    /// Whether all backends give the same bits. The others use `exp` or `tanh`.
    #[doc(hidden)]
    pub const fn is_exact(self) -> bool {
        matches!(self.curve(), Curve::Relu | Curve::SquaredRelu)
    }
}

/// The constants of the activations that have some.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ActivationParameters {
    /// Clamped SwiGLU: where both halves are clamped. The default is 7.
    pub limit: f32,
    /// Clamped SwiGLU: the steepness of the sigmoid. The default is 1.702.
    pub alpha: f32,
    /// Clamped SwiGLU: added to the gate. The default is 1.
    pub offset: f32,
    /// SiTU-GLU: the bound of the curve. The default is 4.
    pub beta1: f32,
    /// SiTU-GLU: the bound of the gate. The default is 25.
    pub beta2: f32,
}

impl Default for ActivationParameters {
    fn default() -> Self {
        Self { limit: 7.0, alpha: 1.702, offset: 1.0, beta1: 4.0, beta2: 25.0 }
    }
}

#[doc(hidden)]
impl ActivationParameters {
    /// Each constant with its name, and the activation that uses it.
    fn table(&mut self) -> [(&'static str, &mut f32, Activation); 5] {
        [
            ("limit", &mut self.limit, Activation::ClampedSwiglu),
            ("alpha", &mut self.alpha, Activation::ClampedSwiglu),
            ("offset", &mut self.offset, Activation::ClampedSwiglu),
            ("beta1", &mut self.beta1, Activation::Situglu),
            ("beta2", &mut self.beta2, Activation::Situglu),
        ]
    }

    /// The names of the constants.
    pub fn names() -> [&'static str; 5] {
        Self::default().table().map(|(name, ..)| name)
    }

    /// The constant called `name`.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut f32> {
        self.table().into_iter().find(|row| row.0 == name).map(|row| row.1)
    }

    /// Refuses a constant that was changed although `activation` ignores it. This suits keywords,
    /// which belong to one call, but not a C config, which may serve several activations.
    pub fn check_used_by(mut self, activation: Option<Activation>) -> Checked {
        for ((name, value, user), (_, default, _)) in
            self.table().into_iter().zip(Self::default().table())
        {
            if *value != *default && activation != Some(user) {
                let found =
                    format_args!("activation {}", activation.map_or("None", Activation::name));
                let reason = format_args!("it is a constant of {user}");
                return Err(Refusal::conflict(name, found, reason));
            }
        }
        Ok(())
    }

    /// Within these ranges every activation maps zero to zero, so kernels may pad with zeros.
    pub(crate) fn check(&self) -> Checked {
        let Self { limit, alpha, offset, beta1, beta2 } = *self;
        let positive = |value: f32| value.is_normal() && value > 0.0;
        let rules = [
            ("limit", limit, limit >= 0.0, "it must be zero or more"),
            ("alpha", alpha, alpha.is_finite(), "it must be finite"),
            ("offset", offset, offset.is_finite(), "it must be finite"),
            ("beta1", beta1, positive(beta1), "it must be finite and above zero"),
            ("beta2", beta2, positive(beta2), "it must be finite and above zero"),
        ];
        match rules.into_iter().find(|&(_, _, holds, _)| !holds) {
            Some((name, value, _, rule)) => Err(Refusal::value(name, value, rule)),
            None => Ok(()),
        }
    }
}
