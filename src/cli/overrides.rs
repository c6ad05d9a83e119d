//! `--tensor-type` and `--tensor-type-file`. The first match wins, so the order in which the two
//! flags are interleaved matters, and clap's derive cannot keep it.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use requant::Override;

const ITEM: &str = "tensor-type";
const FILE: &str = "tensor-type-file";

pub struct Overrides(pub Vec<Override>);

impl Args for Overrides {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name).action(ArgAction::Append);
        let item = flag(ITEM)
            .value_name("REGEX=TYPE")
            .help("Use TYPE for the tensors or nodes that match REGEX; may be repeated");
        let file = flag(FILE)
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("Read REGEX=TYPE items for --tensor-type from a file, separated by white space");
        command.args([item, file])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Overrides {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |name| matches.indices_of(name).into_iter().flatten();
        let items = matches.get_many(ITEM).into_iter().flatten().cloned().map(Override::Item);
        let files = matches.get_many(FILE).into_iter().flatten().cloned().map(Override::File);
        let mut all: Vec<_> = places(ITEM).zip(items).chain(places(FILE).zip(files)).collect();
        all.sort_by_key(|(place, _)| *place);
        Ok(Self(all.into_iter().map(|(_, given)| given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
