//! Sorts the types of a release into the jobs that write them, and gives each job the options that
//! apply to it.

use requant::{Data, Effort, Error, Options};

/// Publishers cut their files here.
const LARGEST_FILE: u64 = 50_000_000_000;

const LOOSE_TARGET: u64 = 1 << 50;

const FLOAT_TYPES: [&str; 3] = ["F32", "F16", "BF16"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Gguf,
    Mlx,
    /// A checkpoint whose type needs statistics of activations, as for GPTQ.
    Calibrated,
    /// A checkpoint that is rounded to nearest.
    Rounded,
}

/// The types that one job writes.
#[derive(Debug)]
pub struct Group {
    pub kind: Kind,
    /// A size target takes one type, `auto` or `mlx-auto`.
    is_auto: bool,
    pub types: Vec<String>,
    pub options: Options,
    /// Whether it waits for the release's own imatrix.
    pub wants_imatrix: bool,
}

pub fn of_types(types: &str, options: &Options) -> Result<Vec<Group>, Error> {
    let mut groups = Vec::<Group>::new();
    for name in types.split(',').map(str::trim) {
        let kind = kind_of(name, options)?;
        let is_auto = is_auto(name);
        match groups.iter_mut().find(|group| group.kind == kind && group.is_auto == is_auto) {
            Some(group) => group.types.push(name.into()),
            None => groups.push(Group {
                kind,
                is_auto,
                types: vec![name.into()],
                options: options.clone(),
                wants_imatrix: false,
            }),
        }
    }
    // An option that no job takes stays with all of them, and is refused.
    let has = |is_meant: fn(&Group) -> bool| groups.iter().any(is_meant);
    let has_gguf = has(|group| group.kind == Kind::Gguf);
    let has_checkpoint = has(|group| group.kind != Kind::Gguf);
    let has_auto = has(|group| group.is_auto);
    let has_statistics = has(|group| group.kind != Kind::Rounded);
    for group in &mut groups {
        let options = &mut group.options;
        match group.kind {
            Kind::Gguf if has_checkpoint => forget_those_of_checkpoints(options),
            Kind::Gguf => {}
            _ if has_gguf => forget_those_of_gguf(options),
            _ => {}
        }
        if has_auto && !group.is_auto {
            forget_target(options);
        }
        if has_statistics && group.kind == Kind::Rounded {
            forget_calibration(options);
        }
        group.settle_options();
    }
    Ok(groups)
}

pub fn is_auto(type_name: &str) -> bool {
    type_name.to_lowercase().ends_with("auto")
}

fn is_float(type_name: &str) -> bool {
    FLOAT_TYPES.contains(&&*type_name.to_uppercase())
}

fn kind_of(name: &str, options: &Options) -> Result<Kind, Error> {
    let meanings = match requant::types(Some(name)) {
        // A bare width, such as 4bit.
        Err(_) if requant::is_type(name) => Vec::new(),
        meanings => meanings?,
    };
    let has_mlx_layout = options.layout.as_ref().is_some_and(|it| it.eq_ignore_ascii_case("mlx"));
    if name.to_lowercase().starts_with("mlx-") || (is_auto(name) && has_mlx_layout) {
        return Ok(Kind::Mlx);
    }
    let of_checkpoint = meanings.iter().find(|meaning| meaning.containers.contains(&"safetensors"));
    Ok(match of_checkpoint.filter(|_| !is_float(name)) {
        None => Kind::Gguf,
        Some(meaning) if meaning.scheme.data() == Data::None => Kind::Rounded,
        Some(_) => Kind::Calibrated,
    })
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
        let gains = |name: &String| !is_float(name) && !name.eq_ignore_ascii_case("Q8_0");
        let takes_imatrix = matches!(self.kind, Kind::Gguf | Kind::Mlx);
        self.wants_imatrix = takes_imatrix && !has_statistics && self.types.iter().any(gains);
    }

    /// Whether only an output's ending would tell a job that it is to write GGUF.
    pub fn needs_ending(&self) -> bool {
        let is_only_for_gguf = |name: &String| {
            let meanings = requant::types(Some(name)).unwrap_or_default();
            !is_float(name) && meanings.iter().any(|meaning| meaning.containers.contains(&"gguf"))
        };
        self.kind == Kind::Gguf && !self.types.iter().any(is_only_for_gguf)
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
        forget_calibration(&mut options);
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

fn forget_calibration(options: &mut Options) {
    if options.effort == Effort::Best {
        options.effort = Effort::Reference;
    }
    options.calibration = None;
    options.stats = None;
    options.imatrix = None;
    forget_sampling(options);
}

fn forget_target(options: &mut Options) {
    options.target_size = None;
    options.target_bpw = None;
    options.target_memory = None;
    options.target_context = None;
    options.save_recipe = None;
}

fn forget_those_of_checkpoints(options: &mut Options) {
    options.layout = None;
    options.block_size = None;
    options.per_channel = false;
    options.asymmetric = false;
    options.include.clear();
    options.exclude.clear();
}

/// Those that would make the models differ, such as `prune_layers`, stay and are refused.
fn forget_those_of_gguf(options: &mut Options) {
    options.pure = false;
    options.leave_output_tensor = false;
    options.output_tensor_type = None;
    options.token_embedding_type = None;
    options.include_weights.clear();
    options.exclude_weights.clear();
    options.keep_split = false;
    options.split_max_size = None;
    options.override_kv.clear();
    options.pre_tokenizer = None;
    options.mmproj = None;
    options.mtp = None;
}
