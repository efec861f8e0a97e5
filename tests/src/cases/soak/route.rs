//! One connection of the soak, with its regions and their model.

use peal::Status;
use peal_test_kernels::Level;

use super::super::DATA;
use super::super::memory::path_to;
use super::model::{BYTES, Dice, LANES, LIST_ELEMENTS, Model, Places};
use crate::protocol::Memory;
use crate::rank::{Import, Link, Rank, Region};

pub struct Route<'a> {
    pub sender: Rank<'a>,
    pub target: Rank<'a>,
    pub link: Link<'a>,
    pub data: Region<'a>,
    pub words: Region<'a>,
    pub model: Model,
    source: Region<'a>,
    landing: Region<'a>,
    pub lists: Region<'a>,
    /// Of `data`.
    memory: Memory,
    imports: [Import; 2],
}

/// Where the fixture maps, one import in three is queued instead.
fn import(dice: &mut Dice, rank: &Rank, link: &Link, region: &Region, memory: Memory) -> Import {
    if dice.one_in(3) { link.import_queued(region) } else { link.import_by(path_to(rank.fixture, memory), region) }
}

impl<'a> Route<'a> {
    pub fn new(dice: &mut Dice, sender: &Rank<'a>, target: &Rank<'a>) -> Self {
        let [near, memory] =
            [(); 2].map(|()| dice.pick(&[Memory::Allocated, Memory::Allocated, Memory::AllocatedHost]));
        let (source, landing) = (sender.zeros_in(near, BYTES), sender.zeros(BYTES));
        source.fill(DATA);
        let (link, data, words) = (sender.connect(target), target.zeros_in(memory, BYTES), target.zeros(LANES * 8));
        let imports =
            [import(dice, sender, &link, &data, memory), import(dice, sender, &link, &words, Memory::Allocated)];
        let lists = sender.zeros_in(Memory::AllocatedHost, 56 * LIST_ELEMENTS);
        let (sender, target) = (sender.clone(), target.clone());
        Self { sender, target, link, data, words, model: Model::new(), source, landing, lists, memory, imports }
    }

    pub fn places(&self) -> Places {
        let [to_data, to_words] = self.imports.map(|import| import.at(0));
        let [source, landing, lists] = [&self.source, &self.landing, &self.lists].map(|region| region.at(0));
        Places { peer: self.link.handle, source, landing, to_data, to_words, lists, may_prepare: !self.sender.on_gpu }
    }

    /// Replaces the data's region with a new one, which the old key must not reach.
    pub fn register_anew(&mut self, dice: &mut Dice) {
        let old_key = self.data.key();
        self.link.release(self.imports[0]);
        self.data.deregister_when_released();
        self.data = self.target.zeros_in(self.memory, BYTES);
        self.model.data.fill(0);
        self.imports[0] = import(dice, &self.sender, &self.link, &self.data, self.memory);
        let refusal = self.link.try_import(self.sender.fixture.setup.queued, old_key, true).err();
        assert_eq!(refusal.map(|refusal| refusal.status()), Some(Status::Revoked));
    }

    /// Makes the next request on a channel one that the target refuses.
    pub fn doom(&self, level: Level, channel: u32) {
        let doomed = self.target.zeros(8);
        let import = self.link.import_queued(&doomed);
        self.sender.run(level, |p| _ = p.put_value(import.at(0), 1, 8).channel(channel).defer());
        self.link.release(import);
        doomed.deregister_when_released();
    }

    pub fn assert_is_as_modelled(&self) {
        assert_eq!(self.words.words(0, LANES), self.model.words);
        for (name, region, wanted) in
            [("put", &self.data, &self.model.data), ("got", &self.landing, &self.model.landing)]
        {
            let found = region.read(0, BYTES);
            let first = || found.iter().zip(wanted).position(|(found, wanted)| found != wanted);
            assert!(found == *wanted, "what was {name} differs from the model at offset {:?}", first());
        }
    }

    pub fn close(&self) {
        self.link.disconnect();
        self.imports.iter().for_each(|&import| self.link.release(import));
        [&self.source, &self.landing, &self.lists].into_iter().for_each(Region::deregister_when_released);
        if !self.target.site.was_killed() {
            [&self.data, &self.words].into_iter().for_each(Region::deregister_when_released);
        }
    }
}
