//! Sorts the types of a release into the jobs that write them, since one job writes one container.

use requant::{Effort, Error, Options};

/// Publishers cut their files here, and the hub used to refuse larger ones.
const LARGEST_FILE: u64 = 50_000_000_000;

const LOOSE_TARGET: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Gguf,
    Mlx,
    OtherCheckpoint,
}

#[derive(Debug)]
pub struct Group {
    pub kind: Kind,
    pub types: Vec<String>,
    pub options: Options,
    /// Whether it waits for the release's own imatrix.
    pub wants_imatrix: bool,
}

pub fn of_types(types: &str, options: &Options) -> Result<Vec<Group>, Error> {
    let mut groups = Vec::<Group>::new();
    for name in types.split(',').map(str::trim) {
        let kind = kind_of(name, options)?;
        match groups.iter_mut().find(|group| group.kind == kind) {
            Some(group) => group.types.push(name.into()),
            None => groups.push(Group {
                kind,
                types: vec![name.into()],
                options: options.clone(),
                wants_imatrix: false,
            }),
        }
    }
    groups.iter_mut().for_each(Group::settle_options);
    Ok(groups)
}

fn kind_of(name: &str, options: &Options) -> Result<Kind, Error> {
    let meanings = requant::types(Some(name))?;
    let is_for = |container| meanings.iter().any(|meaning| meaning.containers.contains(&container));
    if name.to_lowercase().starts_with("mlx-") {
        Ok(Kind::Mlx)
    } else if is_for("gguf") && (options.layout.is_none() || !is_for("safetensors")) {
        Ok(Kind::Gguf)
    } else if is_for("safetensors") {
        Ok(Kind::OtherCheckpoint)
    } else {
        Err(Error::Usage(format!("{name} is a type for ONNX, which a release cannot measure")))
    }
}

impl Group {
    fn settle_options(&mut self) {
        // Of two types that turn out the same the first is kept, and programs look for this one.
        self.types.sort_by_key(|name| !name.eq_ignore_ascii_case("Q4_K_M"));
        let options = &mut self.options;
        options.resume = true;
        if self.kind == Kind::Gguf && !options.keep_split {
            options.split_max_size.get_or_insert(LARGEST_FILE);
        }
        let runs_model = options.effort == Effort::Best || options.calibration.is_some();
        if !runs_model {
            // They are for the imatrix and for the measuring.
            forget_sampling(options);
        }
        let has_statistics = runs_model || options.imatrix.is_some() || options.stats.is_some();
        let gains = |name: &String| {
            !["F32", "F16", "BF16", "Q8_0", "COPY"].contains(&&*name.to_uppercase())
        };
        self.wants_imatrix =
            !has_statistics && self.kind != Kind::OtherCheckpoint && self.types.iter().any(gains);
    }

    /// The options for a quick plan that is made before there is an imatrix, to find any refusal and
    /// the files' names.
    pub fn options_for_outline(&self) -> Options {
        let mut options = self.options.clone();
        let Options { target_size, target_bpw, target_memory, .. } = options;
        if target_size.is_none() && target_bpw.is_none() && target_memory.is_none() {
            // This chooses the same formats as an imatrix does, and needs none.
            if self.wants_imatrix {
                options.effort = Effort::Best;
            }
            return options;
        }
        // Probes take minutes, and without them only a loose target is sure to be met.
        options.effort = Effort::Reference;
        options.calibration = None;
        forget_sampling(&mut options);
        options.target_size = target_size.map(|_| LOOSE_TARGET);
        options.target_memory = target_memory.map(|_| LOOSE_TARGET);
        options.target_bpw = target_bpw.map(|_| 16.0);
        options
    }
}

fn forget_sampling(options: &mut Options) {
    options.chunks = None;
    options.context = None;
    options.parse_special = false;
    options.tokenizer = None;
}
