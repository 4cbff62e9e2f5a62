; packaging/build defines VERSION, BUNDLE_DIRECTORY, OUTPUT_PATH and SIZE_KIB.
!ifdef NSIS_WIN32_MAKENSIS
  Unicode true
!else
  Target amd64-unicode ; so that Wine needs no 32-bit support
!endif
!include LogicLib.nsh
!include MUI2.nsh

!define UNINSTALL_KEY "Software\Microsoft\Windows\CurrentVersion\Uninstall\Timbrel"
!define PROGID_KEY "Software\Classes\Timbrel.Adapter"
!define PYTHONW_PATH "$INSTDIR\python\pythonw.exe"
!define OPEN_ARGUMENTS "-I -m timbrel_app open"

Name "Timbrel"
OutFile "${OUTPUT_PATH}"
RequestExecutionLevel user
ManifestDPIAware true
InstallDir "$LOCALAPPDATA\Programs\Timbrel"
InstallDirRegKey HKCU "${UNINSTALL_KEY}" InstallLocation
SetCompressor zlib

!define MUI_ICON "${BUNDLE_DIRECTORY}/timbrel.ico"
!define MUI_UNICON "${BUNDLE_DIRECTORY}/timbrel.ico"
!define MUI_FINISHPAGE_RUN "${PYTHONW_PATH}"
!define MUI_FINISHPAGE_RUN_PARAMETERS "${OPEN_ARGUMENTS}"
!insertmacro MUI_PAGE_DIRECTORY
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_PAGE_FINISH
!insertmacro MUI_UNPAGE_CONFIRM
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE English

!macro AbortWithMessage MESSAGE
  MessageBox MB_OK|MB_ICONEXCLAMATION "${MESSAGE}" /SD IDOK
  SetErrorLevel 2
  Abort
!macroend

; A running executable cannot be opened for writing.
!macro AbortIfRunning NAME
  ${If} ${FileExists} "$INSTDIR\python\${NAME}"
    ClearErrors
    FileOpen $0 "$INSTDIR\python\${NAME}" a
    ${If} ${Errors}
      !insertmacro AbortWithMessage "Timbrel is running. Close it, and try again."
    ${EndIf}
    FileClose $0
  ${EndIf}
!macroend

!macro RemoveProgramFiles
  RMDir /r "$INSTDIR\python"
  RMDir /r "$INSTDIR\bin"
!macroend

; Timbrel becomes the default handler of an extension only if it has none.
!macro RegisterExtension EXTENSION
  WriteRegStr HKCU "Software\Classes\${EXTENSION}\OpenWithProgids" Timbrel.Adapter ""
  ReadRegStr $0 HKCR "${EXTENSION}" ""
  ${If} $0 == ""
    WriteRegStr HKCU "Software\Classes\${EXTENSION}" "" Timbrel.Adapter
  ${EndIf}
!macroend

!macro UnregisterExtension EXTENSION
  DeleteRegValue HKCU "Software\Classes\${EXTENSION}\OpenWithProgids" Timbrel.Adapter
  ReadRegStr $0 HKCU "Software\Classes\${EXTENSION}" ""
  ${If} $0 == Timbrel.Adapter
    DeleteRegValue HKCU "Software\Classes\${EXTENSION}" ""
  ${EndIf}
!macroend

!macro EditPath ACTION
  ExecWait '"${PYTHONW_PATH}" -I "$INSTDIR\python\edit_path.py" ${ACTION} "$INSTDIR\bin"'
  SendMessage ${HWND_BROADCAST} ${WM_SETTINGCHANGE} 0 "STR:Environment" /TIMEOUT=1000
  System::Call "shell32::SHChangeNotify(i 0x08000000, i 0, p 0, p 0)"
!macroend

Section
  ; RemoveProgramFiles deletes python and bin recursively, so they must not belong to another application.
  ${IfNot} ${FileExists} "$INSTDIR\Uninstall Timbrel.exe"
    ${If} ${FileExists} "$INSTDIR\python\*.*"
    ${OrIf} ${FileExists} "$INSTDIR\bin\*.*"
      !insertmacro AbortWithMessage "$INSTDIR holds another program. Choose an empty folder."
    ${EndIf}
  ${EndIf}
  !insertmacro AbortIfRunning python.exe
  !insertmacro AbortIfRunning pythonw.exe
  !insertmacro RemoveProgramFiles
  SetOutPath "$INSTDIR"
  WriteUninstaller "$INSTDIR\Uninstall Timbrel.exe"
  File /r "${BUNDLE_DIRECTORY}/*"

  CreateShortcut "$SMPROGRAMS\Timbrel.lnk" "${PYTHONW_PATH}" "${OPEN_ARGUMENTS}" "$INSTDIR\timbrel.ico"
  WriteRegStr HKCU "${PROGID_KEY}" "" "Voice adapter or model"
  WriteRegStr HKCU "${PROGID_KEY}\DefaultIcon" "" "$INSTDIR\timbrel.ico"
  WriteRegStr HKCU "${PROGID_KEY}\Application" ApplicationName "Timbrel"
  WriteRegStr HKCU "${PROGID_KEY}\shell\open\command" "" '"${PYTHONW_PATH}" ${OPEN_ARGUMENTS} -- "%1"'
  !insertmacro RegisterExtension .safetensors
  !insertmacro RegisterExtension .gguf
  WriteRegStr HKCU "${UNINSTALL_KEY}" DisplayName "Timbrel"
  WriteRegStr HKCU "${UNINSTALL_KEY}" DisplayVersion "${VERSION}"
  WriteRegStr HKCU "${UNINSTALL_KEY}" DisplayIcon "$INSTDIR\timbrel.ico"
  WriteRegStr HKCU "${UNINSTALL_KEY}" InstallLocation "$INSTDIR"
  WriteRegStr HKCU "${UNINSTALL_KEY}" UninstallString '"$INSTDIR\Uninstall Timbrel.exe"'
  WriteRegStr HKCU "${UNINSTALL_KEY}" QuietUninstallString '"$INSTDIR\Uninstall Timbrel.exe" /S'
  WriteRegDWORD HKCU "${UNINSTALL_KEY}" EstimatedSize ${SIZE_KIB}
  WriteRegDWORD HKCU "${UNINSTALL_KEY}" NoModify 1
  WriteRegDWORD HKCU "${UNINSTALL_KEY}" NoRepair 1
  !insertmacro EditPath add
SectionEnd

Section Uninstall
  !insertmacro AbortIfRunning python.exe
  !insertmacro AbortIfRunning pythonw.exe
  Delete "$SMPROGRAMS\Timbrel.lnk"
  DeleteRegKey HKCU "${PROGID_KEY}"
  !insertmacro UnregisterExtension .safetensors
  !insertmacro UnregisterExtension .gguf
  DeleteRegKey HKCU "${UNINSTALL_KEY}"
  !insertmacro EditPath remove
  !insertmacro RemoveProgramFiles
  RMDir /r "$LOCALAPPDATA\Timbrel\runtime" ; the downloaded torch; the user's data in the parent directory is kept
  Delete "$INSTDIR\timbrel.ico"
  Delete "$INSTDIR\LICENCE.txt"
  Delete "$INSTDIR\THIRD-PARTY-LICENCES.txt"
  Delete "$INSTDIR\STARTER-MODEL.md"
  Delete "$INSTDIR\Uninstall Timbrel.exe"
  RMDir "$INSTDIR"
SectionEnd
