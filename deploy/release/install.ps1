<#
Downloads a release of coord for Windows, verifies its checksum, unpacks it, and adds it to this user's PATH.

    install.ps1 [-From URL_OR_FOLDER] [-Folder FOLDER] [-AgentAtLogon]

-AgentAtLogon asks for an agent's token, unless COORD_TOKEN has one, and starts an agent at each logon.
#>
param(
    # The copy of this script in a release has that release's URL here.
    [string]$From = '',
    [string]$Folder = "$env:LOCALAPPDATA\Programs\coord",
    [switch]$AgentAtLogon
)

# The block keeps its settings from a session that runs this script through Invoke-Expression.
& {
    $ErrorActionPreference = 'Stop'
    # Windows PowerShell downloads many times slower while it shows progress.
    $ProgressPreference = 'SilentlyContinue'
    if (-not $From) { throw 'This copy of the script belongs to no release; give -From the URL or the folder of one.' }
    $Folder = $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Folder)
    $work = Join-Path ([IO.Path]::GetTempPath()) ([IO.Path]::GetRandomFileName())

    function Get-ReleaseFile($name) {
        $path = Join-Path $work $name
        try {
            if ($From -match '^https?://') { Invoke-WebRequest -UseBasicParsing "$($From.TrimEnd('/'))/$name" -OutFile $path }
            else { Copy-Item -LiteralPath (Join-Path $From $name) $path }
        } catch { throw "Cannot get $name from $From ($_). -From names the URL or the folder of a release's files." }
        $path
    }

    try {
        $null = [IO.Directory]::CreateDirectory($work)
        $sums = [IO.File]::ReadAllText((Get-ReleaseFile SHA256SUMS))
        if ($sums -notmatch '(?m)^([0-9a-f]{64})  (coord-[\w.+-]+-windows-x86_64\.zip)$') { throw 'That release has no build for Windows.' }
        $expected, $name = $Matches[1], $Matches[2]
        $zip = Get-ReleaseFile $name
        if ((Get-FileHash -LiteralPath $zip -Algorithm SHA256).Hash -ne $expected) {
            throw "$name does not match its checksum, so nothing was installed. Run this again, and report it if it stays so."
        }
        # Both programs must be of one version, so neither is replaced unless both can be.
        foreach ($program in @('coord.exe', 'coord-trainer.exe' | ForEach-Object { Join-Path $Folder $_ })) {
            try { if (Test-Path -LiteralPath $program) { [IO.File]::Open($program, 'Open', 'Write', 'None').Dispose() } }
            catch { throw "$program is in use. Stop coord and its agent, and run this again." }
        }
        Add-Type -AssemblyName System.IO.Compression.FileSystem
        [IO.Compression.ZipFile]::ExtractToDirectory($zip, "$work/files")
        $null = [IO.Directory]::CreateDirectory($Folder)
        Get-ChildItem -LiteralPath "$work/files" | Copy-Item -Destination $Folder -Recurse -Force
    } finally { Remove-Item -LiteralPath $work -Recurse -Force }

    if ($env:OS -eq 'Windows_NT') {
        # The registry is read directly, since .NET would expand the variables in the user's PATH for good.
        $path = (Get-Item HKCU:\Environment).GetValue('Path', '', 'DoNotExpandEnvironmentNames')
        if ($path -split ';' -notcontains $Folder) {
            Set-ItemProperty HKCU:\Environment Path "$path;$Folder".TrimStart(';') -Type ExpandString
            # Setting any variable this way tells Explorer to read them all again.
            [Environment]::SetEnvironmentVariable('COORD_INSTALLING', $null, 'User')
            $env:Path += ";$Folder"
        }
    }
    if ($AgentAtLogon) {
        $token = if ($env:COORD_TOKEN) { $env:COORD_TOKEN } else { Read-Host "Paste the agent's token" }
        $file = "$env:LOCALAPPDATA\coord\agent.token"
        $null = New-Item -ItemType File -Force $file
        $null = icacls $file /inheritance:r /grant:r "*$([Security.Principal.WindowsIdentity]::GetCurrent().User.Value):F"
        [IO.File]::WriteAllText($file, $token)
        $shortcut = (New-Object -ComObject WScript.Shell).CreateShortcut("$([Environment]::GetFolderPath('Startup'))\coord agent.lnk")
        $shortcut.TargetPath, $shortcut.Arguments = "$Folder\coord.exe", "agent --setup --token-file `"$file`""
        $minimized = 7
        $shortcut.WindowStyle = $minimized
        $shortcut.Save()
        Write-Host "An agent starts at each logon. To stop that, delete $($shortcut.FullName)."
    }
    Write-Host "coord is in $Folder. Run ``coord ui --setup``, or double-click coord.exe."
}
