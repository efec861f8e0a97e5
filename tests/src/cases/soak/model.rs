//! Random programs, and what they must leave in memory. The model is arrays of bytes and words, and knows nothing of
//! peal.

use std::ops::Range;

use peal_test_kernels::{Place, RawHandle, pattern};

use super::super::DATA;
use crate::program::Program;

/// The teams that share a connection. Each has a window of the data, and a word that only grows.
pub const LANES: u64 = 4;
const WINDOW: u64 = 48 << 10;
pub const BYTES: u64 = LANES * WINDOW;
pub const CHANNELS: u64 = 3;

/// SplitMix64.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    pub fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// Mostly short, and at times longer than a chunk of staging or a frame.
    fn length(&mut self) -> u64 {
        let longest = match self.below(100) {
            0..70 => 40,
            70..93 => 300,
            93..99 => 3000,
            _ => 20_000,
        };
        self.below(longest)
    }
}

/// The first bytes of what a connection's programs name.
pub struct Places {
    pub peer: RawHandle,
    pub source: Place,
    pub landing: Place,
    pub to_data: Place,
    pub to_words: Place,
    /// Room for [`LIST_ELEMENTS`], in host memory.
    pub lists: Place,
    /// Whether the host may prepare a list for one use. Dropping one waits for a GPU's kernels.
    pub may_prepare: bool,
}

/// Enough for a round in which every operation is the longest list.
pub const LIST_ELEMENTS: u64 = LANES * 200 * 8;

pub fn at(start: Place, offset: u64) -> Place {
    Place { offset: offset.into(), ..start }
}

fn span(start: u64, bytes: u64) -> Range<usize> {
    start as usize..(start + bytes) as usize
}

/// What a lane promises to whoever watches its word.
#[derive(Clone, Copy)]
pub enum Promise {
    /// These bytes of the data come from this position in the source.
    Data { offset: u64, position: u64, bytes: u64 },
    /// When the word has this value, every earlier promise is kept.
    Word(u64),
}

#[derive(Clone)]
pub struct Model {
    source: Vec<u8>,
    pub data: Vec<u8>,
    pub landing: Vec<u8>,
    pub words: [u64; LANES as usize],
    /// The elements of this round's lists.
    pub lists: Vec<(Place, Place, u64)>,
}

impl Model {
    pub fn new() -> Self {
        let [mut source, data, landing] = [(); 3].map(|()| vec![0; BYTES as usize]);
        pattern::fill(&mut source, DATA, 0);
        Self { source, data, landing, words: [0; LANES as usize], lists: Vec::new() }
    }

    /// Writes up to `most` operations and a flush. Transfers are unordered among themselves, so no two of them overlap.
    pub fn improvise(
        &mut self,
        dice: &mut Dice,
        p: &mut Program,
        places: &Places,
        (lane, channel): (u64, u32),
        most: u64,
    ) -> Vec<Promise> {
        let (signal, word) = (at(places.to_words, lane * 8), &mut self.words[lane as usize]);
        let (mut offset, mut promises) = (lane * WINDOW + dice.below(WINDOW / 4), Vec::new());
        for _ in 0..most {
            let (kind, flags, step) = (dice.below(100), u32::from(dice.one_in(2)), 1 + dice.below(1 << 33));
            let bytes = if (45..60).contains(&kind) { 1 + dice.below(8) } else { dice.length() };
            if offset + bytes > (lane + 1) * WINDOW {
                break;
            }
            let (position, before) = (dice.below(BYTES - bytes), *word);
            let (to, from) = (at(places.to_data, offset), at(places.source, position));
            // The transfer, cut into a few elements.
            let mut list = |to: Place, from: Place| {
                let (first, count) = (at(places.lists, 56 * self.lists.len() as u64), 1 + dice.below(8));
                let cuts = |nth| bytes * nth / count;
                let moved = |place: Place, nth| at(place, place.offset.first + cuts(nth));
                self.lists.extend((0..count).map(|nth| (moved(to, nth), moved(from, nth), cuts(nth + 1) - cuts(nth))));
                (first, count, places.may_prepare && dice.one_in(2))
            };
            let line = match kind {
                0..8 => {
                    let (first, count, is_prepared) = list(to, from);
                    let line = p.put_list(first, count).peer(places.peer).prepared(is_prepared);
                    *word += u64::from(kind < 3);
                    if kind < 3 { line.signal(signal) } else { line }
                }
                8..30 => p.put(to, from, bytes),
                30..40 => {
                    *word += 1;
                    p.put_signal(to, from, bytes, signal)
                }
                40..45 => {
                    *word += step;
                    p.put_signal_set(to, from, bytes, signal, (*word).into())
                }
                45..60 => p.put_value(to, pattern::window(DATA, position), bytes),
                60..78 => {
                    self.landing[span(offset, bytes)].copy_from_slice(&self.data[span(offset, bytes)]);
                    if kind < 65 {
                        let (first, count, is_prepared) = list(at(places.landing, offset), to);
                        p.get_list(first, count).peer(places.peer).prepared(is_prepared)
                    } else {
                        p.get(at(places.landing, offset), to, bytes)
                    }
                }
                78..90 => {
                    *word += step;
                    p.signal_add(signal, step)
                }
                90..96 => {
                    *word += step;
                    p.signal_set(signal, *word)
                }
                96 => {
                    *word += step;
                    p.fetch_add(signal, step).returns(before)
                }
                97 => {
                    *word += step;
                    p.compare_swap(signal, before, *word).returns(before)
                }
                98 => p.compare_swap(signal, before + 1, 0).returns(before),
                _ => p.flush(places.peer),
            };
            line.channel(channel).flags(flags);
            if kind < 60 {
                self.data[span(offset, bytes)].copy_from_slice(&self.source[span(position, bytes)]);
                promises.push(Promise::Data { offset, position, bytes });
            }
            if *word != before {
                promises.push(Promise::Word(*word));
            }
            offset += if kind < 78 { bytes + dice.below(4) } else { 0 };
        }
        p.flush(places.peer).channel(channel);
        promises
    }

    /// After a round in which channels failed: each word is one that its lane gave it, all that it vouches for is
    /// there, and no byte is neither old nor new.
    pub fn assert_allows(&self, before: &Self, promises: &[Vec<Promise>], words: &[u64], data: &[u8]) {
        for (lane, promises) in promises.iter().enumerate().filter(|&(lane, _)| words[lane] != before.words[lane]) {
            let kept = promises.iter().position(|&promise| matches!(promise, Promise::Word(it) if it == words[lane]));
            let kept = kept.unwrap_or_else(|| panic!("lane {lane} never made its word {}", words[lane]));
            for promise in &promises[..kept] {
                if let Promise::Data { offset, bytes, .. } = *promise {
                    let range = span(offset, bytes);
                    assert!(data[range.clone()] == self.data[range], "a signal vouches for lost bytes at {offset}");
                }
            }
        }
        let stray = (0..data.len()).find(|&nth| data[nth] != self.data[nth] && data[nth] != before.data[nth]);
        assert_eq!(stray, None, "the offset of a byte that nothing wrote");
    }
}

/// Waits for each value of a lane's word in turn, and checks in the same kernel what it vouches for.
pub fn watch(p: &mut Program, promises: &[Promise], data: Place, word: Place) {
    for stretch in promises.split_inclusive(|promise| matches!(promise, Promise::Word(_))) {
        let Some(&Promise::Word(value)) = stretch.last() else { return };
        p.wait(word, value);
        for promise in stretch {
            if let Promise::Data { offset, position, bytes } = *promise {
                p.verify(at(data, offset), bytes, DATA, position);
            }
        }
    }
}
