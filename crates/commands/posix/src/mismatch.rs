//! Describes how the result of one call differs from what was expected.

use std::borrow::Cow;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// The part of a call's result that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ResultField {
    /// Whether the call succeeded and, if it did not, its errno.
    Errno,
    /// Something that a probe or case relies on.
    Precondition,
    Data,
    XattrValue,
    Type,
    Mode,
    Owner,
    Group,
    LinkCount,
    Size,
    Count,
    Offset,
    /// A listing has a missing or repeated entry.
    Entries,
    /// A listing has an entry that nobody created.
    ExtraEntry,
    /// A listing has only one of `.` and `..`.
    DotEntries,
    /// A field that nothing treats specially, with its name in reports.
    Other(Cow<'static, str>),
}

impl From<&'static str> for ResultField {
    fn from(name: &'static str) -> Self {
        Self::Other(name.into())
    }
}

impl Display for ResultField {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Errno => "result",
            Self::Precondition => "precondition",
            Self::Data => "data",
            Self::XattrValue => "value",
            Self::Type => "type",
            Self::Mode => "mode",
            Self::Owner => "owner",
            Self::Group => "group",
            Self::LinkCount => "link count",
            Self::Size => "size",
            Self::Count => "count",
            Self::Offset => "offset",
            Self::Entries => "entries",
            Self::ExtraEntry => "entry",
            Self::DotEntries => "dots",
            Self::Other(name) => name,
        })
    }
}

/// A difference between a call's expected and actual result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Mismatch {
    pub(crate) field: ResultField,
    pub(crate) expected: String,
    pub(crate) got: String,
    /// Whether the model has lost track of the filesystem's state, so that the case must stop.
    pub(crate) is_fatal: bool,
    /// For wrong data, the index of the first wrong byte in the returned buffer.
    pub(crate) position: Option<u64>,
}

impl Mismatch {
    /// A fatal mismatch.
    pub(crate) fn new(
        field: impl Into<ResultField>,
        expected: impl Display,
        got: impl Display,
    ) -> Self {
        let (expected, got) = (expected.to_string(), got.to_string());
        Self { field: field.into(), expected, got, is_fatal: true, position: None }
    }
}
