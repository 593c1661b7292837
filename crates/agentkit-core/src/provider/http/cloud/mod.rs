//! The clouds that serve several vendors' models: their addresses, errors and own credentials.

#[cfg(feature = "aws")]
pub(crate) mod aws;
#[cfg(any(feature = "aws", feature = "gcp"))]
mod context;
#[cfg(feature = "gcp")]
pub(crate) mod gcp;

use super::{failure::error_from_body, options::BaseUrl};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::environment::Environment;

/// An endpoint of Amazon Bedrock.
#[derive(Debug)]
pub struct Bedrock {
    /// Its base URL.
    pub url: BaseUrl,
    /// Whether it is Mantle, and not Runtime.
    pub is_mantle: bool,
    /// What a model's id begins with there, before its vendor's name.
    pub id_prefix: &'static str,
}

impl Bedrock {
    /// The endpoint at `url`, which is Mantle if `mantle` or its name says so. That name is also in
    /// the address of a VPC endpoint.
    pub(crate) fn at(url: BaseUrl, mantle: bool, region: Option<&str>) -> Self {
        let host = url.host();
        let is_mantle = mantle || host.split('.').any(|label| label == "bedrock-mantle");
        let is_gov_cloud = host.split('.').chain(region).any(|name| name.starts_with("us-gov-"));
        let id_prefix = match (is_mantle, is_gov_cloud) {
            (true, _) => "",
            (false, true) => "us-gov.",
            (false, false) => "global.",
        };
        Self { url, is_mantle, id_prefix }
    }

    /// The region of the variables, else with the feature `aws` that of the profile.
    pub(crate) fn region(environment: &Environment) -> Result<String> {
        const VARIABLES: &[&str] = &["AWS_REGION", "AWS_DEFAULT_REGION"];
        #[cfg(feature = "aws")]
        if environment.first_set(VARIABLES).is_none()
            && let Some(region) = aws::profile_region(environment)?
        {
            return checked("the AWS profile's `region`", &region, "region", "-").map(Into::into);
        }
        url_part(environment, "region", VARIABLES, "-").map(Into::into)
    }

    pub(crate) fn origin(region: &str, mantle: bool) -> String {
        if mantle {
            format!("https://bedrock-mantle.{region}.api.aws")
        } else {
            format!("https://bedrock-runtime.{region}.amazonaws.com")
        }
    }

    /// Classifies an error of Bedrock, which answers 424 when the model behind it has failed.
    pub fn error(status: u16, body: &str) -> Error {
        let error = error_from_body(status, body);
        match status {
            424 => Error::new(ErrorKind::Overloaded, error.message()).with_status(status),
            _ => error,
        }
    }
}

/// The value of the first of `variables` that is set, as a part of a host name or a path. It may
/// hold letters, digits and `punctuation`, so it cannot lead a request elsewhere.
///
/// # Errors
/// `Config`, naming the variable, if none is set or the value has another character.
pub fn url_part<'a>(
    environment: &'a Environment,
    what: &str,
    variables: &[&'static str],
    punctuation: &str,
) -> Result<&'a str> {
    let Some((name, value)) = environment.first_set(variables) else {
        return Err(Error::config(format!("there is no {what}; set {}", variables.join(" or "))));
    };
    checked(name, value, what, punctuation)
}

fn checked<'a>(name: &str, value: &'a str, what: &str, punctuation: &str) -> Result<&'a str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    if value.starts_with(is_plain) && value.chars().all(|c| is_plain(c) || punctuation.contains(c))
    {
        return Ok(value);
    }
    Err(Error::config(format!(
        "{name} does not name a {what}; it takes only letters, digits and `{punctuation}`"
    )))
}
