//! BF16 and FP8 (E4M3), in integer arithmetic, so that every GPU and the CPU give the same bits.

/// The greatest FP8 value.
const FP8_MAX: f32 = 448.0;
/// A group's greatest magnitude counts as at least this.
const SMALLEST_MAX: f32 = 1e-4;
const INFINITY: u32 = 0x7f80_0000;

/// Two BF16 values, the low one first.
#[inline(always)]
pub fn widen(pair: u32) -> [f32; 2] {
    [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)]
}

/// Rounds to the nearest BF16, and a tie to the even one.
#[inline(always)]
pub fn to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// The bits of the greatest magnitude among eight BF16 values, as an `f32`. A NaN is the greatest.
#[inline(always)]
pub fn greatest(vector: [u32; 4]) -> u32 {
    let of = |pair: u32| (pair << 16 & 0x7fff_0000).max(pair & 0x7fff_0000);
    of(vector[0]).max(of(vector[1])).max(of(vector[2]).max(of(vector[3])))
}

/// What a group's values are multiplied by, and the scale that undoes that. `is_rounded` makes both powers of two.
#[inline(always)]
pub fn scales(greatest: u32, is_rounded: bool) -> (f32, f32) {
    let greatest = f32::from_bits(greatest.max(SMALLEST_MAX.to_bits()));
    let scale = greatest * (1.0 / FP8_MAX);
    if is_rounded & (greatest.to_bits() < INFINITY) {
        let power = (scale.to_bits() + 0x7f_ffff) & INFINITY;
        return (f32::from_bits((254 << 23) - power), f32::from_bits(power));
    }
    (FP8_MAX / greatest, scale)
}

/// Rounds to the nearest FP8, and a tie to the even one. The magnitude is a NaN, or below 464.
#[inline(always)]
fn to_fp8(value: f32) -> u32 {
    /// Adding it rounds to a multiple of 2^-9, which FP8's subnormal values are.
    const ROUNDER: f32 = 16384.0;
    const SMALLEST_NORMAL: u32 = 121 << 23;
    let (sign, magnitude) = (value.to_bits() >> 24 & 0x80, value.to_bits() & 0x7fff_ffff);
    let subnormal = (f32::from_bits(magnitude) + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
    let normal = (magnitude + 0x7_ffff + (magnitude >> 20 & 1)).wrapping_sub(120 << 23) >> 20;
    sign | if magnitude < SMALLEST_NORMAL { subnormal } else { normal.min(0x7f) }
}

/// Eight BF16 values, multiplied by `factor`, as FP8.
#[inline(always)]
pub fn quantise(vector: [u32; 4], factor: f32) -> u64 {
    #[inline(always)]
    fn two(pair: u32, factor: f32) -> u32 {
        let [low, high] = widen(pair);
        to_fp8(low * factor) | to_fp8(high * factor) << 8
    }
    let low = two(vector[0], factor) | two(vector[1], factor) << 16;
    let high = two(vector[2], factor) | two(vector[3], factor) << 16;
    u64::from(high) << 32 | u64::from(low)
}
