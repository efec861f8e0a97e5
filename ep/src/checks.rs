//! The limits of a call, and the words for what a kernel has found.

use std::fmt::Display;

use peal::{Error, Result, Status};
use peal_ep_kernels::failure::{Failure, Field};
use peal_ep_kernels::layout::{GROUP, Layout, MAX_RANKS, MAX_TOP_K, Shape};

/// The kernels count rows in 32 bits.
const MAX_TOKENS: u32 = 1 << 15;
const MAX_HIDDEN: u32 = 1 << 16;
const MAX_EXPERTS: u32 = 1 << 15;

pub(crate) fn invalid(why: impl Display) -> Error {
    Error::new(Status::InvalidArgument, why)
}

pub(crate) fn check_within(name: &str, value: u32, most: u32) -> Result<()> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    let status = if value == 0 { Status::InvalidArgument } else { Status::LimitReached };
    Err(Error::new(status, format_args!("{name} is {value}, and must be from 1 to {most}")))
}

pub(crate) fn layout(shape @ Shape { max_tokens, hidden, experts }: Shape, ranks: u32) -> Result<Layout> {
    check_within("the number of ranks", ranks, MAX_RANKS)?;
    check_within("the maximum of tokens", max_tokens, MAX_TOKENS)?;
    check_within("the hidden size", hidden, MAX_HIDDEN)?;
    check_within("the number of experts", experts, MAX_EXPERTS)?;
    if !hidden.is_multiple_of(GROUP) {
        return Err(invalid(format_args!("the hidden size {hidden} is not a multiple of {GROUP}")));
    } else if !experts.is_multiple_of(ranks) {
        return Err(invalid(format_args!("{experts} experts cannot be shared equally among {ranks} ranks")));
    }
    Ok(Layout::new(shape, ranks))
}

pub(crate) fn check_tokens(shape: Shape, tokens: u32, top_k: u32) -> Result<()> {
    if tokens > shape.max_tokens {
        let why = format_args!("there are {tokens} tokens, and the agreed maximum is {}", shape.max_tokens);
        return Err(Error::new(Status::OutOfRange, why));
    }
    check_within("top-k", top_k, MAX_TOP_K)
}

/// Checks arrays, each by its name, address and alignment.
pub(crate) fn check_arrays(arrays: &[(&str, usize, usize)]) -> Result<()> {
    arrays.iter().try_for_each(|&(name, address, alignment)| match address {
        0 => Err(invalid(format_args!("`{name}` is null"))),
        _ if address.is_multiple_of(alignment) => Ok(()),
        _ => Err(Error::new(Status::Misaligned, format_args!("`{name}` is not aligned to {alignment} bytes"))),
    })
}

pub(crate) fn explain(failure: Failure) -> Error {
    match failure {
        Failure::Lost { rank, status: Status::TimedOut } => {
            Error::new(Status::TimedOut, format_args!("rank {rank} did not answer in time, and was masked"))
        }
        Failure::Lost { rank, status: Status::StaleHandle | Status::Revoked | Status::RemoteAccess } => {
            Error::new(Status::PeerLost, format_args!("rank {rank} has ended its buffer, and was masked"))
        }
        Failure::Masked { rank } => Error::new(
            Status::PeerLost,
            format_args!("a sum lacks a result of rank {rank}, which is masked, and is NaN"),
        ),
        Failure::BadExpert { token, id: i32::MIN | i32::MAX } => Error::new(
            Status::OutOfRange,
            format_args!("token {token} has an expert id of 32 bits or more, which is out of range"),
        ),
        Failure::Lost { rank, status } => Error::new(status, format_args!("rank {rank} was masked: {status}")),
        Failure::Mismatch { rank, field, theirs, ours } => {
            const CALLS: [&str; 5] = [
                "a BF16 dispatch",
                "an FP8 dispatch",
                "an FP8 dispatch with rounded scales",
                "an FP8 dispatch with UE8M0 scales",
                "a combine",
            ];
            let name = |call: u32| CALLS.get(call as usize).unwrap_or(&"an unknown call");
            let what = match field {
                Field::Step => format!("it is at step {theirs}, and this rank at {ours}"),
                Field::Call => format!("it made {}, and this rank {}", name(theirs), name(ours)),
                Field::MaxTokens => format!("its maximum of tokens is {theirs}, and this rank's {ours}"),
                Field::Hidden => format!("its hidden size is {theirs}, and this rank's {ours}"),
                Field::Experts => format!("its number of experts is {theirs}, and this rank's {ours}"),
                Field::Handle => "its handle is of another dispatch".to_owned(),
            };
            invalid(format_args!("rank {rank} disagrees, and was masked: {what}"))
        }
        Failure::BadExpert { token, id } => {
            Error::new(Status::OutOfRange, format_args!("token {token} has the expert id {id}, which is out of range"))
        }
        Failure::OtherExpert { token, id } => {
            invalid(format_args!("a combine gave token {token} the expert id {id}, which its dispatch did not"))
        }
        Failure::OtherHandle => invalid("a combine's handle is not of a dispatch with the same sizes"),
    }
}
