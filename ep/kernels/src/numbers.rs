//! BF16 and FP8 (E4M3), with no conversion instruction, so that every GPU and the CPU give the same bits.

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

/// Rounds a magnitude below 464 to the nearest FP8, and a tie to the even one.
#[inline(always)]
fn to_fp8(value: f32) -> u32 {
    const SMALLEST_NORMAL: u32 = 121 << 23;
    // A float that is 2^20 times as great has FP8's last place, so adding it rounds, and leaves the multiple of that
    // place in the low bits. Its own low bits, which are even, cancel its exponent's bias in the result.
    const ROUNDER: u32 = (20 << 23) + (141_u32 * 8).wrapping_neg() % 256;
    let rounder = (value.to_bits() & INFINITY).max(SMALLEST_NORMAL) + ROUNDER;
    let sum = (value.abs() + f32::from_bits(rounder)).to_bits();
    sum.wrapping_add(sum >> 20) & 0xff
}

/// Eight BF16 values, multiplied by a factor from [`scales`], as FP8. In a group that is not finite they are NaN.
#[inline(always)]
pub fn quantise(vector: [u32; 4], factor: f32) -> u64 {
    #[inline(always)]
    fn four(first: u32, second: u32, factor: f32) -> u32 {
        let ([a, b], [c, d]) = (widen(first), widen(second));
        let signs = (first >> 8 & 0x80) | (first >> 16 & 0x8000) | (second << 8 & 0x80_0000) | (second & 0x8000_0000);
        signs | to_fp8(a * factor) | to_fp8(b * factor) << 8 | to_fp8(c * factor) << 16 | to_fp8(d * factor) << 24
    }
    let nans = if factor > 0.0 { 0 } else { u64::MAX };
    u64::from(four(vector[2], vector[3], factor)) << 32 | u64::from(four(vector[0], vector[1], factor)) | nans
}
