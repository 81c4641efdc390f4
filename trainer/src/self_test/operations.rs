//! Each kind of operation that training needs, forward and backward, in the shapes and memory layouts of real jobs. GPU
//! libraries choose a kernel by these, and one kernel can fail where the others work.

use coord_job::settings::Optimizer;
use coord_job::{Purpose, Randomness};
use tch::{Device, Kind, Tensor};

use crate::family::normal;
use crate::nn::rotary::{Axis, Pairing, Rotary};
use crate::nn::{AttentionKernel, attend, dropout};
use crate::optimizer::{self, ParamSlice, Update};
use crate::torch::{LoraFactors, lora_linear, upload};

#[derive(Clone, Copy)]
pub enum Operation {
    Convolution,
    LoraLayer,
    RotaryHeads,
    Embedding,
    DropoutMask,
    Update(Optimizer),
    Attention { head_size: i64, keys: Keys },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    SelfAttention,
    CrossAttention,
    Causal,
}

/// SD 1.5 has heads of 40, 80 and 160 values; SD 2, SDXL and CLIP have 64; the flow-matching models have 128.
pub const ALL: [Operation; 15] = [
    Operation::Convolution,
    Operation::LoraLayer,
    Operation::RotaryHeads,
    Operation::Embedding,
    Operation::DropoutMask,
    Operation::Update(Optimizer::Adamw),
    Operation::Update(Optimizer::Adafactor),
    Operation::Attention { head_size: 40, keys: Keys::SelfAttention },
    Operation::Attention { head_size: 40, keys: Keys::CrossAttention },
    Operation::Attention { head_size: 64, keys: Keys::SelfAttention },
    Operation::Attention { head_size: 64, keys: Keys::CrossAttention },
    Operation::Attention { head_size: 64, keys: Keys::Causal },
    Operation::Attention { head_size: 80, keys: Keys::CrossAttention },
    Operation::Attention { head_size: 128, keys: Keys::SelfAttention },
    Operation::Attention { head_size: 160, keys: Keys::SelfAttention },
];

const PROMPT_TOKENS: i64 = 77;

/// Where an operation runs. On the host in fp64, it gives the values that a device must match.
#[derive(Clone, Copy)]
pub struct Target {
    pub device: Device,
    pub kind: Kind,
    /// True for a UNet's real width. A CPU uses a small one, since it can be very slow in 16 bits.
    pub is_full_size: bool,
}

impl Operation {
    pub fn name(self) -> String {
        match self {
            Self::Convolution => "convolution".into(),
            Self::LoraLayer => "LoRA layer".into(),
            Self::RotaryHeads => "RMS norm or rotary embedding".into(),
            Self::Embedding => "embedding".into(),
            Self::DropoutMask => "dropout mask".into(),
            Self::Update(_) => "optimizer step".into(),
            Self::Attention { head_size, .. } => format!("attention with heads of {head_size}"),
        }
    }

    /// Returns the output and any gradients, on the host in fp64.
    pub fn run(self, target: Target) -> Vec<Tensor> {
        let results = match self {
            Self::Convolution => target.convolution(),
            Self::LoraLayer => target.lora_layer(),
            Self::RotaryHeads => target.rotary_heads(),
            Self::Embedding => target.embedding(),
            Self::DropoutMask => target.dropout_mask(),
            Self::Update(optimizer) => target.update(optimizer),
            Self::Attention { head_size, keys } => target.attention(head_size, keys),
        };
        results.iter().map(|result| result.detach().to_device(Device::Cpu).to_kind(Kind::Double)).collect()
    }
}

fn seeded(name: &str, shape: &[i64]) -> Tensor {
    normal(Randomness::new(0, name, 0), Purpose::Noise, shape)
}

impl Target {
    fn width(self) -> i64 {
        if self.is_full_size { 320 } else { 32 }
    }

    pub fn constant(self, name: &str, shape: &[i64]) -> Tensor {
        upload(&seeded(name, shape).to_kind(self.kind), self.device)
    }

    /// A random weight, scaled by its fan-in `inputs` to preserve the variance.
    pub fn weight(self, name: &str, shape: &[i64], inputs: i64) -> Tensor {
        self.constant(name, shape) / (inputs as f64).sqrt()
    }

    fn leaf(self, name: &str, shape: &[i64]) -> Tensor {
        self.constant(name, shape).set_requires_grad(true)
    }

    /// The output, and the leaves' gradients of a random projection of it.
    fn with_gradients(self, output: Tensor, leaves: &[&Tensor]) -> Vec<Tensor> {
        (&output * self.constant("direction", &output.size())).sum(None).backward();
        [output].into_iter().chain(leaves.iter().map(|leaf| leaf.grad())).collect()
    }

    fn convolution(self) -> Vec<Tensor> {
        let width = self.width();
        let image = self.leaf("image", &[1, width, 4, 4]);
        let kernel = self.weight("kernel", &[width, width, 3, 3], 9 * width).set_requires_grad(true);
        let [bias, gain] = ["bias", "gain"].map(|name| self.constant(name, &[width]));
        let convolve = |x: Tensor, stride| x.conv2d(&kernel, Some(&bias), [stride; 2], [1, 1], [1, 1], 1);
        let hidden = convolve(image.upsample_nearest2d([8, 8], None, None), 1);
        let hidden = hidden
            .group_norm(width / if self.is_full_size { 10 } else { 8 }, Some(&gain), Some(&bias), 1e-5, true)
            .silu();
        self.with_gradients(convolve(hidden, 2), &[&image, &kernel])
    }

    fn lora_layer(self) -> Vec<Tensor> {
        let (width, rank) = (self.width(), 4);
        let rows = self.leaf("rows", &[2 * PROMPT_TOKENS, width]);
        let [gain, shift] = ["gain", "shift"].map(|name| self.constant(name, &[width]));
        let (down, up) =
            (self.weight("down", &[3, rank, width], width), self.weight("up", &[3, width, rank], rank));
        let factors =
            LoraFactors { down_grad: down.zeros_like(), up_grad: up.zeros_like(), down, up, scale: 0.5 };
        let (weight, bias) =
            (self.weight("weight", &[3 * width, width], width), self.constant("bias", &[3 * width]));
        let normed = rows.layer_norm([width], Some(gain), Some(shift), 1e-5, true);
        let mut results = self.with_gradients(
            lora_linear(&normed, (&weight, Some(&bias)), None, &factors, None).gelu("none"),
            &[&rows],
        );
        results.extend([factors.down_grad, factors.up_grad]);
        results
    }

    fn rotary_heads(self) -> Vec<Tensor> {
        let (packed, gain) = (self.leaf("heads", &[1, 16, 3, 2, 128]), self.leaf("gain", &[128]));
        let positions = Vec::from_iter((0..16).map(|token| [token / 4, token % 4]));
        let rotary = Rotary::new(&Axis::all(&[64, 64], 100.0), &positions, Pairing::Adjacent, self.device);
        self.with_gradients(
            rotary.apply(&packed.select(2, 1).rms_norm([128], Some(&gain), 1e-6)),
            &[&packed, &gain],
        )
    }

    fn embedding(self) -> Vec<Tensor> {
        let table = self.leaf("table", &[50, self.width()]);
        let ids = Tensor::from_slice(&Vec::from_iter((0..PROMPT_TOKENS).map(|at| at * at % 50)));
        self.with_gradients(table.index_select(0, &upload(&ids, self.device)), &[&table])
    }

    /// The dropout hash relies on 32-bit multiplication wrapping on overflow.
    fn dropout_mask(self) -> Vec<Tensor> {
        let keys = upload(&Tensor::from_slice(&[0x6b43_a9b5, -0x1234_5677]).view([2, 1]), self.device);
        vec![dropout::is_kept(&dropout::hash_table(1024, self.device), &keys, 0.25)]
    }

    /// Always runs in fp32. Adam divides by the gradient's magnitude, so it needs exact gradients, not rounded ones.
    fn update(self, kind: Optimizer) -> Vec<Tensor> {
        let parameters = &Tensor::zeros([256], (Kind::Float, self.device));
        let halves =
            [0, 128].map(|start| ParamSlice { range: start..start + 128, shape: vec![4, 32], group: 0 });
        let mut optimizer = optimizer::new(kind, &Default::default(), &halves, self.device);
        for (step, name) in [(1, "first"), (2, "second")] {
            let grad_sum = &upload(&seeded(name, &[256]), self.device);
            optimizer.update(&Update {
                step,
                rates: &[0.1],
                weight_decay: 0.01,
                parameters,
                rounding: None,
                grad_sum,
                sample: None,
                rescaled: &[],
                gradient_scale: 1.0,
            });
        }
        vec![parameters.shallow_clone()]
    }

    /// Queries, keys and values are views of one layer's output, as in the networks.
    fn attention(self, head_size: i64, keys: Keys) -> Vec<Tensor> {
        let (tokens, heads) = if self.is_full_size { (256, 2) } else { (16, 1) };
        let tokens = if keys == Keys::Causal { PROMPT_TOKENS } else { tokens };
        let packed = |name, tokens, parts| self.leaf(name, &[2, tokens, parts, heads, head_size]);
        let leaves = match keys {
            Keys::CrossAttention => vec![packed("queries", tokens, 1), packed("prompt", PROMPT_TOKENS, 2)],
            Keys::SelfAttention | Keys::Causal => vec![packed("all", tokens, 3)],
        };
        let parts: Vec<_> = leaves.iter().flat_map(|leaf| leaf.unbind(2)).collect();
        let output = attend(
            AttentionKernel::Fused,
            &[0, 1, 2].map(|at| parts[at].transpose(1, 2)),
            keys == Keys::Causal,
        );
        self.with_gradients(output, &Vec::from_iter(&leaves))
    }
}
