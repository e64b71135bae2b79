//! Summing a task's stretches into its output.
#![allow(unsafe_code)]

use super::{softmax::Softmax, task::Task};
use crate::cpu::{simd::Simd, threads::SharedOutput};

/// Takes the result of one row over one stretch.
pub trait Sink<S: Simd> {
    fn add(&mut self, simd: S, row: usize, softmax: Softmax<S>, sums: &[f32]);
}

/// Each row's state over the stretches so far.
pub struct Totals<'a, S: Simd> {
    task: &'a Task<'a>,
    softmaxes: Vec<Softmax<S>>,
    sums: Vec<f32>,
}

impl<'a, S: Simd> Totals<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, task: &'a Task) -> Self {
        let sums = vec![0.0; task.rows() * task.heads.layout.width];
        Self { task, softmaxes: vec![Softmax::new(simd); task.rows()], sums }
    }

    #[inline(always)]
    pub fn write(self, simd: S, output: &SharedOutput) {
        let layout = self.task.heads.layout;
        for (row, sums) in self.sums.chunks_exact(layout.width).enumerate() {
            let factor = self.softmaxes[row].denominator(simd).recip();
            let (token, head) = self.task.token_and_head(row);
            let index = (self.task.output_row + token) * layout.query_heads + head;
            // SAFETY: each token and query head belongs to one task, which is summed once.
            let output = unsafe { output.part(index * layout.head_size, layout.head_size) };
            for (output, sum) in output.iter_mut().zip(sums) {
                *output = sum * factor;
            }
        }
    }
}

impl<S: Simd> Sink<S> for Totals<'_, S> {
    #[inline(always)]
    fn add(&mut self, simd: S, row: usize, softmax: Softmax<S>, sums: &[f32]) {
        let blend = self.softmaxes[row].merge(simd, softmax);
        blend.apply(simd, &mut self.sums[row * sums.len()..][..sums.len()], sums);
    }
}

/// Results that are kept apart until the earlier stretches are in. Summing them any sooner would
/// round differently.
pub struct Record<S: Simd> {
    softmaxes: Vec<(usize, Softmax<S>)>,
    sums: Vec<f32>,
}

impl<S: Simd> Record<S> {
    pub fn new() -> Self {
        Self { softmaxes: Vec::new(), sums: Vec::new() }
    }

    #[inline(always)]
    pub fn replay(&self, simd: S, totals: &mut Totals<S>) {
        let sums = self.sums.chunks_exact(totals.task.heads.layout.width);
        for (&(row, softmax), sums) in self.softmaxes.iter().zip(sums) {
            totals.add(simd, row, softmax, sums);
        }
    }
}

impl<S: Simd> Sink<S> for Record<S> {
    #[inline(always)]
    fn add(&mut self, _: S, row: usize, softmax: Softmax<S>, sums: &[f32]) {
        self.softmaxes.push((row, softmax));
        self.sums.extend_from_slice(sums);
    }
}
