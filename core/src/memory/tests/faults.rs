//! Fails each driver call of a whole life cycle in turn, and finds nothing left behind.

use super::*;

/// Runs `scenario` on two processes, once for each call that either of them makes.
fn fail_each_call(imex: bool, scenario: impl Fn(&[Arc<Process>; 2]) -> Result<()>) {
    let mut errors = 0;
    for (victim, code) in [0, 1].into_iter().flat_map(|v| [Code::NOT_PERMITTED, Code::UNKNOWN].map(|c| (v, c))) {
        for skip in 0.. {
            let machine = machine(imex);
            let processes = [machine.process(), machine.process()];
            processes[victim].fail_after(skip, code);
            let outcome = scenario(&processes);
            let unreached = processes[victim].clear_faults();
            // Shown only if the test fails.
            println!("{code:?} from {:?}: {outcome:?}", processes[victim].take_calls().get(skip));
            assert_clean(&machine, &processes);
            if unreached {
                outcome.unwrap();
                break;
            }
            errors += usize::from(outcome.is_err());
        }
    }
    assert!(errors > 20);
}

/// Process 0 owns `registration`, and process `importer` maps it on its second GPU.
fn share(processes: &[Arc<Process>; 2], importer: usize, owner: &Rank, registration: Registration) -> Result<()> {
    let importer = Rank::open(&processes[importer], Some(1), Limits::UNLIMITED)?;
    let connection = importer.mapper.connect(owner.me);
    let offer = owner.offer(registration)?;
    let mapping = importer.map(&offer)?;
    assert!(importer.process.kernel_may_access(1, mapping.gpu_addr().unwrap() + offer.key.length - 1));
    mapping.release()?;
    assert_eq!(importer.mapper.evict(&offer.key)?, Eviction::Closed);
    connection.close()?;
    offer.registration.release()
}

fn share_allocation(allocate: impl Fn(&Arc<Process>) -> FakeAllocation) {
    for importer in [0, 1] {
        fail_each_call(true, |processes| {
            let allocation = allocate(&processes[0]);
            let owner = Rank::open(&processes[0], Some(0), Limits::UNLIMITED)?;
            share(processes, importer, &owner, owner.register(allocation.addr, allocation.len)?)
        });
    }
}

#[test]
fn blocks_in_each_mode() {
    for (imex, mode) in [(true, Mode::Yes), (true, Mode::Try), (false, Mode::Try), (true, Mode::No)] {
        fail_each_call(imex, |[process, _]| {
            let gpu = process.open(0, mode)?;
            MemoryBlock::pinned(&gpu, 100)?.free()?;
            MemoryBlock::device(&gpu, 100, 64, mode)?.free()
        });
    }
}

#[test]
fn cuda_malloc() {
    share_allocation(|process| process.malloc(0, 100));
}

#[test]
fn vmm() {
    share_allocation(|process| process.map_granules(&[FD; 2]));
    share_allocation(|process| process.map_granules(&[FABRIC; 2]));
}

#[test]
fn pool_memory() {
    share_allocation(|process| process.malloc_async(0, 100, Sharing::Fd));
    share_allocation(|process| process.malloc_async(0, 100, Sharing::Fabric));
}

#[test]
fn shared_host_memory() {
    for importer in [0, 1] {
        fail_each_call(false, |processes| {
            let owner = Rank::open(&processes[0], Some(0), Limits::UNLIMITED)?;
            share(
                processes,
                importer,
                &owner,
                Registration::from_block(owner.gpu.as_ref(), MemoryBlock::shared_host(&SharedFile::default(), 100)?)?,
            )
        });
    }
}

#[test]
fn pools_in_each_mode() {
    for (imex, mode) in [(true, Mode::Yes), (true, Mode::Try), (false, Mode::Try), (true, Mode::No)] {
        fail_each_call(imex, |[owner, importer]| {
            let options = PoolOptions { sharing: Sharing::Fabric, mode, initial_size: 64, release_threshold: 0 };
            let pool = Pool::on(&owner.open(0, Mode::No)?, &options)?;
            pool.grant(1)?;
            if pool.sharing() != Sharing::None {
                ImportedPool::on(&importer.open(1, Mode::No)?, (&pool.export()?).into())?;
            }
            pool.destroy()
        });
    }
}
